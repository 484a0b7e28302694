"""An operator that is a function of a graph's values, and the ways to call it.

A program that only passes an operator to `load` imports this module, so the graph and the compiler
are imported by the first call.
"""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from firesteel import dtypes
from firesteel.calling import mistakes, nests, recording
from firesteel.errors import OptionError

if TYPE_CHECKING:
    from concurrent.futures import Future

P = ParamSpec("P")
R = TypeVar("R")
# Annotations of parameters that take an array as it is: as a list of sizes, or as a number.
_NOT_TENSORS = r"(typing\.)?Any|.*\b(int|Dim|Axes)\b.*"
_TENSORS = r"(<class ')?([\w.]+\.)?Value('>| \| None)?"
_LITERALS = (list, int, float, np.generic)


@dataclass(frozen=True, init=False)
class Spec:
    """A tensor's shape and type, without its contents. A size that data decides is None."""

    shape: tuple[Any, ...]
    dtype: np.dtype

    def __init__(self, shape: Sequence[int | None], dtype: DTypeLike = "float32") -> None:
        try:
            sizes = tuple(n if n is None else operator.index(n) for n in shape)
            vars(self).update(shape=sizes, dtype=dtypes.of(dtype))
        except TypeError as error:
            raise OptionError(f"a Spec needs integer sizes and a type: {error}") from None
        if any(n is not None and n < 0 for n in sizes):
            raise OptionError(f"a Spec cannot have shape {list(sizes)}")


@cache
def _module(name: str) -> Any:
    return import_module(f"firesteel.{name}")


def is_building() -> bool:
    """Whether operators add primitives to a graph, as they do while the compiler traces them."""
    return _module("graph.builder").is_building()


class GraphOperator(Generic[P, R]):
    """A function from tensors and plain Python values to tensors, made of other operators.

    On a network's tensors it adds to that network. On arrays and buffers it runs at once: it is
    compiled by its first call, and that code serves other sizes too.
    """

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None = None,
        *,
        fixed: Collection[str] = (),
        inline: bool = False,
    ) -> None:
        """The sizes of the parameters in `fixed` are compiled in. In a network it is one layer,
        or with `inline`, the layers of the operators that it calls."""
        if not callable(function):
            raise OptionError(f"an operator needs a function, not {function!r}")
        self.function, self.inline = function, inline
        self.name: str = name or getattr(function, "__name__", "operator").strip("<>")
        self.fixed = frozenset([fixed] if isinstance(fixed, str) else fixed)
        self.__wrapped__, self.__name__, self.__doc__ = function, self.name, function.__doc__
        if self.fixed and (unknown := self.fixed - self.signature.parameters.keys()):
            raise OptionError(
                f"`fixed` names {min(unknown)!r}, but {self.name} has no such parameter"
            )

    def __repr__(self) -> str:
        bare = [p.replace(annotation=p.empty) for p in self.signature.parameters.values()]
        return f"<operator {self.name}{inspect.Signature(bare)}>"

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def _tensor_parameters(self) -> list[tuple[int, str]]:
        """Those for which a number or a list can only mean a tensor."""
        parameters = enumerate(self.signature.parameters.values())
        return [(n, p.name) for n, p in parameters if re.fullmatch(_TENSORS, str(p.annotation))]

    @overload
    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> R: ...
    @overload
    def __call__(self, /, *args: Any, **keywords: Any) -> Any: ...
    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if is_building():
            return self._on_values(*self._with_arrays(args, keywords))
        try:
            args, keywords = self._with_arrays(args, keywords)
            leaves, structure = nests.flatten_call(args, keywords)
            if (recorder := recording.recorder_of(leaves)) is not None:
                return recorder.call(self, args, keywords)
            return _module("eager").call(self, leaves, structure)
        except Exception as error:
            if (found := mistakes.locate(error, self.name)) is error:
                raise
            raise found from error

    def _with_arrays(self, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        for position, name in self._tensor_parameters:
            if position < len(args) and isinstance(args[position], _LITERALS):
                args = (*args[:position], array_of(args[position]), *args[position + 1 :])
            elif keywords and isinstance(keywords.get(name), _LITERALS):
                keywords[name] = array_of(keywords[name])
        return args, keywords

    def _on_values(self, args: Any, keywords: dict[str, Any]) -> Any:
        """Arrays become constants, except for parameters that are declared as something else."""
        leaves, _ = nests.flatten((args, keywords))
        if not any(isinstance(leaf, np.ndarray) for leaf in leaves):
            return self.function(*args, **keywords)
        constant, bound = _module("graph.builder").constant, self.signature.bind(*args, **keywords)
        like = float_among(x for x in leaves if not isinstance(x, np.ndarray))
        for name, argument in bound.arguments.items():
            if not re.fullmatch(_NOT_TENSORS, str(self.signature.parameters[name].annotation)):
                own, structure = nests.flatten(argument)
                own = [constant(adapted(x, like)) if isinstance(x, np.ndarray) else x for x in own]
                bound.arguments[name] = nests.rebuild(structure, own)
        return self.function(*bound.args, **bound.kwargs)

    def infer_shapes(self, /, *args: Any, **keywords: Any) -> Any:
        """A `Spec` for each result, with no compiling. Tensors may be given as `Spec`s."""
        with mistakes.Located(self.name):
            return _module("eager").infer_shapes(
                self, *nests.flatten(self._with_arrays(args, keywords))
            )

    def workspace_size(self, /, *args: Any, device: Any = None, **keywords: Any) -> int:
        """The bytes of working memory for this call. Tensors may be given as `Spec`s."""
        with mistakes.Located(self.name):
            return _module("eager").workspace_size(
                self, *nests.flatten(self._with_arrays(args, keywords)), device
            )

    def execute(
        self, /, *args: Any, out: Any, workspace: Any = None, stream: Any = None, **keywords: Any
    ) -> Future[Any]:
        """Write the results into `out`, which is arranged as they are, in its turn on `stream`.

        The caller must leave all the memory alone until the future is done.
        """
        with mistakes.Located(self.name):
            leaves, structure = nests.flatten(self._with_arrays(args, keywords))
            return _module("eager").execute(self, leaves, structure, out, workspace, stream)


def array_of(literal: Any) -> np.ndarray:
    """A number or a list as an array. Python's floats become float32."""
    array = np.asarray(literal)
    is_plain = array.dtype == dtypes.FLOAT64 and not hasattr(literal, "dtype")
    return array.astype(dtypes.FLOAT32) if is_plain else array


def float_among(tensors: Iterable[Any]) -> np.dtype | None:
    """The first floating-point type that one of these has."""
    types = (x.dtype for x in tensors if hasattr(x, "dtype"))
    return next(filter(dtypes.is_float, types), None)


def adapted(array: np.ndarray, like: np.dtype | None) -> np.ndarray:
    """An array as an operand beside a tensor of type `like`. NumPy makes float64 unless it is told
    otherwise, so that type gives way as a Python number does."""
    gives_way = array.dtype == dtypes.FLOAT64 and like is not None and dtypes.is_float(like)
    return array.astype(like, copy=False) if gives_way else array


@overload
def graph(function: Callable[P, R], /, *, fixed: Collection[str] = ()) -> GraphOperator[P, R]: ...
@overload
def graph(*, fixed: Collection[str]) -> Callable[[Callable[P, R]], GraphOperator[P, R]]: ...
def graph(function: Any = None, /, *, fixed: Collection[str] = ()) -> Any:
    """Make one operator of a function that calls others. It is compiled and fused as a whole.

    Arrays that it takes from around it are constants, which are packed once. The sizes of the
    parameters in `fixed` are compiled in.
    """
    if function is None:
        return lambda function: graph(function, fixed=fixed)
    return GraphOperator(function, fixed=fixed, inline=True)


def engine_cache() -> Any:
    """The engines that calls on arrays and buffers have compiled."""
    return _module("eager.cache").CACHE
