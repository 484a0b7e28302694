"""Terms as Triton source. Every kernel's generated parts come through here."""

from __future__ import annotations

from collections.abc import Sequence

from firesteel import dtypes, symbolic
from firesteel.backends.cuda import arithmetic
from firesteel.backends.cuda.indices import Indices
from firesteel.backends.cuda.source import Code, Source, signature_type
from firesteel.backends.program import FAILURE_RECORD, Slot
from firesteel.dtypes import FLOAT32, INT64, DType
from firesteel.format import abi
from firesteel.graph import terms
from firesteel.graph.core import VALUE
from firesteel.graph.terms import Term
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim


def element(operand: Strided, position: Sequence[Dim]) -> Term:
    return terms.make("load", operand.dtype, (), [operand.locate(position)], operand.slot)


def epilogue(spec: Kernel, position: Sequence[Dim]) -> tuple[Term, Term]:
    """The place and the value of a hand-scheduled kernel's result at a position."""
    changes = dict(zip(spec.rows, position, strict=True))
    place, value = terms.substitute([spec.place, spec.value], changes)
    return place, value


class Scope(Indices):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.conditions: tuple[Code, ...] = ()  # Memory is touched only where all hold.
        self.rough: set[Term] = set()

    def relax(self, dtype: DType, *roots: Term) -> None:
        """Let terms use the GPU's approximations, if `dtype` is too narrow to show them."""
        if dtypes.is_half(dtype):
            self.rough = self.rough | arithmetic.rough_terms(roots)

    def where(self, holds: Code | Dim) -> Scope:
        inner = self.inner()
        if holds != 1:
            inner.conditions += (holds if isinstance(holds, Code) else self.condition(holds),)
        return inner

    def wait(self, *roots: Term) -> None:
        """Wait for earlier launches, and start the plain loads of some terms long before their
        use. Weights need not wait."""
        everything = terms.walk(roots)
        hidden = set(terms.walk(term for term in everything if term.kind == "masked"))
        loads = [x for x in everything if x.kind == "load" and not x.operands and x not in hidden]
        for load in loads:
            if load.detail in self.source.settings.constants:
                self.read(load)
        self.source.wait()
        for load in loads:
            self.read(load)

    def give(self, root: Term, value: Code) -> None:
        """Supply the argument that `root` is over."""
        self.known.update((term, value) for term in terms.walk([root]) if term.kind == "argument")

    def value(self, term: Term) -> Code:
        if term not in self.known:
            self.known[term] = getattr(self, f"_{term.kind}")(term)
        return self.known[term]

    def buffer(self, slot: int, dtype: DType) -> Code:
        return self.source.parameter(Slot(slot), f"*{signature_type(arithmetic.in_memory(dtype))}")

    def mask(self, *parts: Code) -> Code | None:
        """The lanes in which these values belong to a position that is in use."""
        parts += self.conditions
        names = sorted({*map(str, self.conditions)}.union(*(part.masks for part in parts)))
        return self.source.let(" & ".join(names), *parts) if names else None

    def offset(self, load: Term) -> Code:
        scope = self.inner() if load.operands else self
        for n, pick in enumerate(load.operands):
            scope.bind(terms.pick(n), self.value(pick), is_wide=True)
        return scope.index(load.indices[0])

    def read(self, load: Term) -> Code:
        """An element in the type that it has in memory, or zero where it is not in use."""
        if (key := ("bits", load)) not in self.known:
            offset = self.offset(load)
            address = f"{self.buffer(load.detail, load.dtype)} + {offset}"
            if (mask := self.mask(offset)) is None:
                self.known[key] = self.source.let(f"tl.load({address})", offset)
            else:
                self.known[key] = self.source.let(f"device.read({address}, {mask})", offset, mask)
        return self.known[key]

    def store(self, place: Term, value: Code, only_if: Code | Dim = 1) -> None:
        offset = self.offset(place)
        address = f"{self.buffer(place.detail, place.dtype)} + {offset}"
        bits = arithmetic.to_memory(value.text, place.dtype)
        mask = self.where(only_if).mask(offset, value)
        self.source.write(f"device.write({address}, {bits}, {mask})")

    def is_sound(self) -> Code:
        """Whether no check has failed so far. If one fails in a parallel branch, threads may
        disagree, so this can mask a store, but must not steer a loop or a load."""
        return self.source.let(f"tl.load({self.source.parameter(FAILURE_RECORD, '*i64')}) == 0")

    def finish(self, place: Term, value: Term, result: Code) -> None:
        """Run an epilogue on a kernel's result."""
        self.relax(place.dtype, value)
        self.give(value, result)
        self.store(place, self.value(value))

    def _constant(self, term: Term) -> Code:
        return self.source.let(arithmetic.literal(term))

    def _integer(self, term: Term) -> Code:
        index = self.index(term.indices[0], is_wide=True)
        text = arithmetic.apply("cast", term.dtype, INT64, [f"tl.cast({index}, tl.int64)"])
        return self.source.let(text, index)

    def _load(self, term: Term) -> Code:
        bits = self.read(term)
        text = arithmetic.from_memory(bits.text, term.dtype)
        return bits if text == bits.text else self.source.let(text, bits)

    def _apply(self, term: Term) -> Code:
        if saturated := arithmetic.saturated(term):
            return self._byte(term.dtype, *saturated)
        is_rough = term in self.rough
        if is_rough and term.dtype == FLOAT32 and (cheaper := self._cheaper(term)):
            return cheaper
        operands = [self.value(operand) for operand in term.operands]
        source = term.operands[-1].dtype
        text = arithmetic.apply(term.detail, term.dtype, source, operands, is_rough)
        return self.source.let(text, *operands)

    def _byte(self, dtype: DType, real: Term, rounding: str) -> Code:
        """Quantization has ties, so only functions that have no exact form may be rough here."""
        self.rough = self.rough | {
            x for x in arithmetic.rough_terms([real]) if x.detail in ("exp", "erf")
        }
        x = self.value(real)
        return self.source.let(f'device.saturate({x}, {arithmetic.name(dtype)}, "{rounding}")', x)

    def _cheaper(self, term: Term) -> Code | None:
        """A product and a sum as one instruction, or a division by a constant as a product."""
        if term.detail == "div" and term.operands[1].kind == "constant":
            x, divisor = term.operands[0], terms.number(term.operands[1])
            if 2.0**-64 < abs(divisor) < 2.0**64:
                return self.value(
                    terms.apply("mul", FLOAT32, x, terms.constant(1 / divisor, FLOAT32))
                )
        for product, other in (term.operands, term.operands[::-1]) if term.detail == "add" else ():
            if (product.kind, product.detail) == ("apply", "mul"):
                parts = [self.value(x) for x in (*product.operands, other)]
                return self.source.let("device.fma({}, {}, {})".format(*parts), *parts)
        return None

    def _masked(self, term: Term) -> Code:
        holds = self.condition(term.indices[0])
        load, fill = term.operands
        while (load.kind, load.detail) == ("apply", "cast"):
            (load,) = load.operands
        inside = self.where(holds).value(term.operands[0])
        is_zero = fill.kind == "constant" and not any(fill.detail)
        if is_zero and load.kind == "load" and ("bits", load) not in self.known:
            return inside  # A masked read gives zeros by itself.
        outside = self.value(fill)
        return self.source.let(f"tl.where({holds}, {inside}, {outside})", holds, inside, outside)

    def _checked(self, term: Term) -> Code:
        value, valid = map(self.value, term.operands)
        source, mask = self.source, self.mask(value, valid)
        failed = source.let(f"~{valid} & {mask}" if mask else f"~{valid}")
        with source.block(f"if device.largest({failed}.to(tl.int32)) != 0"):
            record = source.parameter(FAILURE_RECORD, "*i64")
            number = source.parameter(term.detail, "i64")
            lowest = arithmetic.literal(terms.constant(-(2**63), INT64))
            culprit = source.let(
                f"device.largest(tl.where({failed}, {value}.to(tl.int64), {lowest}))"
            )
            with source.block(f"if tl.atomic_cas({record}, {number} * 0, {number}) == 0"):
                inner = self.inner()
                inner.bind(VALUE, culprit, is_wide=True)
                details = term.detail.details[: abi.MAX_DETAILS]
                for n, detail in enumerate(details or [0], 1):
                    source.write(f"tl.store({record} + {n}, {inner.index(detail, is_wide=True)})")
        return source.let(f"tl.where({valid}, {value}, 0)", value, valid)


def stride(load: Term, loop: Dim) -> Dim | None:
    """How far apart the elements are that a load reads along a loop, if they are evenly spaced."""
    form = symbolic.affine(load.indices[0], [loop])
    is_picked = any(loop in pick.symbols for pick in load.operands)
    return form[1][0] if form and not is_picked else None
