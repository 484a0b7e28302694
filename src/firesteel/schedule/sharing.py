"""One kernel for launches that differ only in where they start within their buffers.

The steps of an unrolled loop are such, and so are the parts of a wide concatenation.
"""

from collections import defaultdict
from dataclasses import replace

from firesteel import symbolic
from firesteel.graph import terms
from firesteel.graph.terms import Term
from firesteel.schedule.plan import Kernel, Plan, Strided
from firesteel.symbolic import Dim, Index, Symbol

# Up to this many each keep their own code, where a fixed offset needs no register.
_MOST_ALIKE = 4


def share_kernels(plan: Plan) -> None:
    """Give such launches one kernel, in which each offset is a symbol that the launch supplies."""
    launches = plan.launches
    general = {kernel: _general(kernel) for kernel in dict.fromkeys(x.kernel for x in launches)}
    alike: dict[Kernel, int] = defaultdict(int)
    for kernel, _ in general.values():
        alike[kernel] += 1
    for launch in launches:
        kernel, offsets = general[launch.kernel]
        if alike[kernel] > _MOST_ALIKE:
            launch.kernel, launch.offsets = kernel, offsets


def _general(kernel: Kernel) -> tuple[Kernel, dict[Symbol, Dim]]:
    if kernel.primitive is not None and not kernel.primitive.takes_epilogue:
        return kernel, {}
    names: dict[tuple[int, Dim], Symbol] = {}

    def named(slot: int, offset: Dim) -> Symbol:
        new = symbolic.symbol(f"launch offset {len(names)}", -(2**62), 2**62, hint=0)
        return names.setdefault((slot, offset), new)

    def moved(term: Term) -> Term:
        if term.kind != "load":
            return term
        (index,) = term.indices
        start = _start(index, {terms.pick(n) for n in range(len(term.operands))})
        index += named(term.detail, start) - start
        return terms.make("load", term.dtype, term.operands, [index], term.detail)

    place, value = terms.transform([kernel.place, kernel.value], moved)
    operands = tuple(
        replace(x, offset=named(x.slot, x.offset)) if isinstance(x, Strided) else x
        for x in kernel.operands
    )
    offsets = {symbol: offset for (_, offset), symbol in names.items()}
    return replace(kernel, place=place, value=value, operands=operands), offsets


def _start(index: Dim, picks: set[Symbol]) -> Dim:
    """The part of an index that is the same for all elements."""
    return sum(
        scale * symbolic.product(atoms)
        for atoms, scale in symbolic.terms(index).items()
        if not any(isinstance(s, Index) or s in picks for s in symbolic.symbols(*atoms))
    )
