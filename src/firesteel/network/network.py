"""The network that users build, look into and edit."""

from __future__ import annotations

import difflib
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from firesteel import dtypes
from firesteel import graph as graphs
from firesteel.arguments import of_type
from firesteel.calling.mistakes import Located
from firesteel.errors import ModelError, OptionError, ShapeError
from firesteel.graph import Graph, Range, Value
from firesteel.importers.onnx import reader
from firesteel.importers.onnx.registry import supported
from firesteel.network import drawing, edits, saving, text
from firesteel.network.model import Model, element_type
from firesteel.network.opening import opened
from firesteel.network.recorder import Recorder
from firesteel.network.tensors import Layer, Tensor
from firesteel.symbolic import Expr, Shape, Symbol

_F = TypeVar("_F", bound=Callable[..., Any])


def _located(method: _F) -> _F:
    @wraps(method)
    def located(*args: Any, **keywords: Any) -> Any:
        with Located(method.__name__):
            return method(*args, **keywords)

    return cast(_F, located)


class Network(graphs.Network):
    """A model that is not yet built: a new, empty one, or one that `read` gives.

    It is made of layers, from which `graph` follows. Only those that an output depends on count.
    It is for one thread at a time.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self) -> None:
        self.metadata = {}
        self._imported: graphs.Network | None = None

    @classmethod
    def of(
        cls, imported: graphs.Network, passes: Iterable[Callable[[Network], Any]] = ()
    ) -> Network:
        """The network for an importer's result, after these passes."""
        network = cls()
        network._imported, network.metadata = imported, imported.metadata
        for each in passes if isinstance(passes, Iterable) else [passes] if passes else ():
            of_type("a rewrite", each, Callable, "a function")
            with Located(f"the pass {getattr(each, '__name__', each)}"):
                each(network)
        return network

    @cached_property
    def _recorder(self) -> Recorder:
        return Recorder(Model() if self._imported is None else opened(self._imported))

    @property
    def _model(self) -> Model:
        return self._recorder.model

    @property
    def _as_read(self) -> graphs.Network | None:
        """The importer's result, for as long as no edit has changed it."""
        return None if "_recorder" in vars(self) and self._model.is_edited else self._imported

    @property
    def graph(self) -> Graph:  # type: ignore[override]
        """Its primitives, which is what the compiler takes."""
        if self._as_read:
            return self._as_read.graph
        if not self._model.main.outputs:
            raise ModelError("the network has no outputs. Give it one with `output`")
        if self._model.lowered is None:
            self._model.lowered = self._model.lower().graph
        return self._model.lowered

    @property
    def origin(self) -> Any:
        return self._as_read.origin if self._as_read else None

    @property
    def input_names(self) -> list[str]:
        return self._as_read.input_names if self._as_read else [x.name for x in self.inputs]

    @property
    def output_names(self) -> list[str]:  # type: ignore[override]
        return list((self._as_read or self._model).output_names)

    @_located
    def input(
        self, name: str, dtype: DTypeLike, shape: Sequence[int | str | Range | Expr | None]
    ) -> Tensor:
        """Add an input. A size is a number, a name for a free size, a `Range`, or None for any."""
        model, element = self._model, supported(dtypes.of(dtype))
        value = Value(element, self._shape(name, shape), name=name)
        declared = ir.Value(type=ir.TensorType(element_type(element)))
        declared.name = model.claim(name)
        model.main.inputs.append(declared)
        model.inputs[declared] = model.values[declared] = value
        model.changed()
        return self._recorder.tensor(declared)

    def _shape(self, name: str, shape: Any) -> Shape:
        """A name that another input has used is the same size."""
        shape = (
            [n.name if isinstance(n, Symbol) else n for n in shape]
            if isinstance(shape, tuple | list)
            else shape
        )
        new = reader.input_shapes({name: None}, {name: shape})[name]
        sizes = (n for x in self._model.inputs.values() for n in x.shape)
        known = {n.name: n for n in sizes if isinstance(n, Symbol)}
        for given, n in zip(shape, new, strict=True):
            if (
                isinstance(given, Range)
                and isinstance(n, Symbol)
                and known.get(n.name, n).bounds != n.bounds
            ):
                raise ShapeError(
                    f"the size {n.name!r} already has another range. Give it only once"
                )
        return tuple(known.get(n.name, n) if isinstance(n, Symbol) else n for n in new)

    @_located
    def constant(
        self, data: Any, dtype: DTypeLike | None = None, name: str | None = None
    ) -> Tensor:
        """Add a constant. An array is copied unless it is read-only. A refit goes by `name`."""
        return self._recorder.constant(data, dtype, name)

    @_located
    def node(
        self, operator: str, /, *inputs: Any, domain: str = "", outputs: int = 1, **attributes: Any
    ) -> Any:
        """Add any ONNX operator, as it is in this network's `opset`. None leaves an input out."""
        given = {
            name: ir.tensor(x) if hasattr(x, "ndim") and x.ndim else x
            for name, x in attributes.items()
        }
        self._model.main.opset_imports.setdefault(domain, 1)
        results = self._recorder.node(operator, inputs, given, domain=domain, outputs=outputs)
        return results[0] if outputs == 1 else tuple(results)

    @property
    def opset(self) -> int:
        """The version of ONNX's operators that `node` adds."""
        return self._model.opset

    def scope(self, name: str) -> AbstractContextManager[None]:
        """A block in which the names of new layers start with `name/`."""
        return self._recorder.scope(name)

    @_located
    def output(self, name: str, tensor: Tensor | str | None = None) -> Tensor:
        """Add an output. With no tensor, it is the one that already has this name."""
        model = self._model
        if not isinstance(name, str) or not name:
            raise OptionError(f"an output's name comes first, and cannot be {name!r}")
        value = self._value(name if tensor is None else tensor)
        if name in model.output_names:
            raise OptionError(f"the network already has an output {name!r}")
        if any(x.name == name and x is not value for x in model.inputs):
            raise OptionError(f"{name!r} is the name of an input")
        model.require_visible(value, model.main)
        model.item(value)
        model.main.outputs.append(value)
        model.output_names.append(name)
        model.taken.add(name)
        model.changed()
        return self._recorder.tensor(value)

    @_located
    def remove_output(self, name: str) -> None:
        """Drop an output, and with it the layers that nothing else needs."""
        model = self._model
        n = model.output_names.index(_choose(name, model.output_names, "output"))
        del model.output_names[n]
        model.main.outputs.pop(n)
        model.changed()

    @_located
    def remove_input(self, name: str) -> None:
        """Drop an input that no layer reads any more."""
        model = self._model
        value = self.inputs[self.input_names.index(_choose(name, self.input_names, "input"))].value
        if model.is_used(value):
            raise ModelError(f"the input {name!r} is still in use. `replace` it first")
        model.main.inputs.remove(value)
        del model.inputs[value]
        model.taken.discard(name)
        model.changed()

    @property
    def inputs(self) -> list[Tensor]:
        return list(map(self._recorder.tensor, self._model.inputs))

    @property
    def outputs(self) -> dict[str, Tensor]:
        tensors = map(self._recorder.tensor, self._model.main.outputs)
        return dict(zip(self._model.output_names, tensors, strict=True))

    @property
    def layers(self) -> list[Layer]:
        """All its layers in an order that can run, those inside branches and loops too."""
        return list(map(self._recorder.layer, self._model.layers))

    @_located
    def find(self, operator: str = "*", name: str = "*") -> list[Layer]:
        """The layers of this type and name. Both may have the wildcards of a shell."""
        return [x for x in self.layers if _is_a(x, operator) and _fits(x.name, name)]

    @_located
    def layer(self, name: str) -> Layer:
        """The layer with exactly this name."""
        named = {layer.name: layer for layer in reversed(self.layers)}
        return named[_choose(name, named, "layer")]

    @_located
    def tensor(self, name: str) -> Tensor:
        """The output, input, constant or layer's result with exactly this name."""
        model = self._model
        used = (x for node in model.layers for x in (*node.inputs, *node.outputs) if x is not None)
        values = itertools.chain(model.main.initializers.values(), used, model.inputs)
        named = {x.name: x for x in values if x.name}
        named.update(zip(model.output_names, model.main.outputs, strict=True))
        return self._recorder.tensor(named[_choose(name, named, "tensor")])

    @_located
    def match(self, first: str, *others: str) -> list[tuple[Layer, ...]]:
        """Each chain of layers of these types in which every layer reads the one before it."""
        chains: list[tuple[Layer, ...]] = [(layer,) for layer in self.find(first)]
        for operator in others:
            chains = [
                (*chain, reader)
                for chain in chains
                for reader in _readers(chain[-1])
                if _is_a(reader, operator)
            ]
        return chains

    def has_chain(self, chain: Sequence[Layer]) -> bool:
        """Whether these layers are still in the network, each reading the one before it."""
        links = itertools.pairwise(chain)
        return chain[-1].node in self._model.live and all(b in _readers(a) for a, b in links)

    @_located
    def replace(self, old: Tensor | Layer | str, new: Any) -> None:
        """Make all that reads `old` read `new`, except the layers that compute `new`.

        For a layer with several outputs, `new` has a tensor for each, or None to keep it. Types
        and shapes may change, if the layers after them can take that.
        """
        olds = list(map(self._value, old.outputs if isinstance(old, Layer) else [old]))
        news = new.outputs if isinstance(new, Layer) else new
        news = news if isinstance(old, Layer) and isinstance(news, tuple | list) else [news]
        if len(news) > len(olds) or any(map(self._model.is_used, olds[len(news) :])):
            raise OptionError(f"{old} has {len(olds)} outputs, but {len(news)} replace them")
        changes = []
        for value, given in zip(olds, news, strict=False):
            if given is not None or len(news) == 1:
                other = self._value(given, like=value)
                changes += [(slot, other) for slot in edits.readers(self._model, value, other)]
        edits.connect(self._recorder, changes)

    @_located
    def insert(self, after: Tensor | Layer | str, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Put `function` between a tensor and all that reads it, and return its result."""
        old = self._recorder.tensor(self._value(after))
        new = function(old)
        self.replace(old, new)
        return new

    @_located
    def remove(self, layer: Layer | str) -> None:
        """Take a layer out. What read its result now reads its first input that is not constant."""
        layer = self.layer(layer) if isinstance(layer, str) else layer
        if not (varying := [x for x in layer.inputs if x is not None and x.data is None]):
            raise OptionError(f"{layer} has no input that could stand for it. Use `replace`")
        self.replace(layer, varying[0])

    @_located
    def rewire(self, layer: Layer | str, position: int, new: Any) -> None:
        """Make one layer read another tensor, as its input with this number."""
        layer = self.layer(layer) if isinstance(layer, str) else layer
        self._value(layer)
        if not -len(layer.inputs) <= position < len(layer.inputs):
            raise OptionError(
                f"{layer} has {len(layer.inputs)} inputs, so none is number {position}"
            )
        slot = edits.Slot(layer.node, position % len(layer.inputs))
        edits.connect(
            self._recorder, [(slot, None if new is None else self._value(new, slot.get()))]
        )

    def _value(self, given: Any, like: ir.Value | None = None) -> ir.Value:
        """A tensor, its name, a layer's first output, or the contents of a new constant."""
        given = self.tensor(given) if isinstance(given, str) else given
        given = given.output if isinstance(given, Layer) else given
        dtype = None if like is None else getattr(self._model.item(like), "dtype", None)
        if isinstance(given, int | float | list) and dtype is not None:
            given = self.constant(given, dtype)
        return self._recorder.own(given, dtype)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(repr, x)) for x in (self.input_names, self.output_names))
        return f"<Network ({inputs}) -> ({outputs})>"

    def __str__(self) -> str:
        return text.listing(self._recorder)

    def to_dot(self) -> str:
        """A drawing in Graphviz's language."""
        return drawing.dot(self._recorder)

    def to_svg(self) -> str:
        return drawing.svg(self._recorder)

    _repr_svg_ = to_svg

    @_located
    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write a drawing to a file that ends in .svg or .dot."""
        drawing.write(self._recorder, path)

    @_located
    def to_onnx(self) -> onnx.ModelProto:
        """The network as an ONNX model. Imported layers stay the nodes that they were."""
        return saving.to_proto(self._model, self.metadata)

    @_located
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file. If the weights do not fit in one, they go to `path + ".data"`."""
        saving.write(self._model, self.metadata, path)


def _readers(layer: Layer) -> list[Layer]:
    return list(dict.fromkeys(reader for x in layer.outputs for reader in x.consumers))


def _is_a(layer: Layer, pattern: str) -> bool:
    return _fits(layer.operator.lower(), pattern.lower())


def _fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _choose(name: str, names: Iterable[str], kind: str) -> str:
    names = list(names)
    if name not in names:
        near = difflib.get_close_matches(str(name), names, cutoff=0.4)
        hint = f". The closest names are {', '.join(map(repr, near))}" if near else ""
        raise OptionError(f"the network has no {kind} {name!r}{hint}")
    return name
