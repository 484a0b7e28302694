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
from functools import cache, cached_property, partial
from types import ModuleType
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
_SIZES = r".*\b(int|Dim|Axes)\b.*"
_NOT_TENSORS = rf"(typing\.)?Any|{_SIZES}"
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
def _builder() -> ModuleType:
    from firesteel.graph import builder

    return builder


@cache
def _eager() -> ModuleType:
    """The one import that looks up: a call on arrays needs the whole compiler."""
    from firesteel import eager

    return eager


def is_building() -> bool:
    """Whether operators add primitives to a graph, as they do while the compiler traces them."""
    return _builder().is_building()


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

    def __get__(self, instance: Any, _: type | None = None) -> Any:
        """A graph operator may be a method."""
        return _Method(self, instance) if self.inline and instance is not None else self

    @property
    def traced(self) -> tuple[Any, ...]:
        """All that compiling it calls or reads."""
        return (self.function,)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def _conversions(self) -> list[tuple[int, str, Any, Callable[[Any], Any]]]:
        """The parameters for which a list can only mean a tensor, or an array only sizes."""
        found: list[tuple[int, str, Any, Callable[[Any], Any]]] = []
        for n, parameter in enumerate(self.signature.parameters.values()):
            annotation = str(parameter.annotation)
            if re.fullmatch(_TENSORS, annotation):
                found.append((n, parameter.name, _LITERALS, array_of))
            elif re.fullmatch(_SIZES, annotation) and not (self.inline or "Value" in annotation):
                found.append((n, parameter.name, np.ndarray, np.ndarray.tolist))
        return found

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
            return _eager().call(self, leaves, structure)
        except Exception as error:
            if (found := mistakes.locate(error, self.name)) is error:
                raise
            raise found from error

    def _with_arrays(self, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        for position, name, kinds, convert in self._conversions:
            if position < len(args) and isinstance(args[position], kinds):
                args = (*args[:position], convert(args[position]), *args[position + 1 :])
            elif keywords and isinstance(keywords.get(name), kinds):
                keywords[name] = convert(keywords[name])
        return args, keywords

    def _on_values(self, args: Any, keywords: dict[str, Any]) -> Any:
        """Arrays become constants, except for parameters that are declared as something else."""
        leaves, _ = nests.flatten((args, keywords))
        if not any(isinstance(leaf, np.ndarray) for leaf in leaves):
            return self.function(*args, **keywords)
        constant, bound = _builder().constant, self.signature.bind(*args, **keywords)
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
            return _eager().infer_shapes(self, *nests.flatten(self._with_arrays(args, keywords)))

    def workspace_size(self, /, *args: Any, device: Any = None, **keywords: Any) -> int:
        """The bytes of working memory for this call. Tensors may be given as `Spec`s."""
        with mistakes.Located(self.name):
            return _eager().workspace_size(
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
            return _eager().execute(self, leaves, structure, out, workspace, stream)


class _Method:
    """A graph operator, with an object for its first argument."""

    def __init__(self, operator: GraphOperator[..., Any], instance: Any) -> None:
        self.__wrapped__ = partial(operator, instance)
        self.infer_shapes = partial(operator.infer_shapes, instance)
        self.workspace_size = partial(operator.workspace_size, instance)
        self.execute = partial(operator.execute, instance)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*args, **keywords)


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
    return _eager().CACHE
