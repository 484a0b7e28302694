"""A model that was read, as layers. What the keywords of `read` did becomes part of the layers."""

import onnx_ir as ir

from firesteel import graph as graphs
from firesteel.errors import UnsupportedError
from firesteel.graph import Value
from firesteel.importers.onnx.reader import Reading
from firesteel.network.model import Model, element_type


def opened(network: graphs.Network) -> Model:
    reading: Reading | None = network.reading
    if reading is None or reading.graph is not network.graph:
        raise UnsupportedError("this network has no layers to look at or edit, only primitives")
    model = Model(reading.converter)
    main = model.main
    main.inputs.clear()
    main.outputs[:] = reading.ends
    model.output_names = list(network.output_names)

    def stand_in(old: ir.Value, new: ir.Value) -> None:
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def vacate(old: ir.Value) -> str:
        """Take a tensor's name for another. Its node may have other outputs that are in use."""
        name = old.name or ""
        if old.is_initializer():
            del main.initializers[name]
        elif old.producer() is not None:
            old.name = model.new_name(name)
        return name

    for old, value in zip(reading.starts, network.graph.inputs, strict=True):
        inside = reading.given[old]
        kind = ir.TensorType(element_type(value.dtype)) if isinstance(inside, Value) else old.type
        new = ir.Value(
            name=vacate(old), type=kind, shape=None if isinstance(inside, Value) else old.shape
        )
        main.inputs.append(new)
        model.inputs[new] = value
        stand_in(
            old,
            _cast(model, new, inside) if isinstance(inside, Value) and inside is not value else new,
        )
    for old, pinned in reading.given.items():
        if old not in reading.starts:
            if pinned.data is None:
                raise UnsupportedError(
                    f"cannot edit a network whose {old.name!r} is pinned to text"
                )
            stand_in(old, model.add_constant(pinned.data, vacate(old)))
    model.retype()
    for n, (end, value) in enumerate(zip(list(main.outputs), network.graph.outputs, strict=True)):
        if isinstance(inside := model.item(end), Value) and inside.dtype != value.dtype:
            main.outputs[n] = _cast(model, end, value)
    return model


def _cast(model: Model, value: ir.Value, like: Value) -> ir.Value:
    to = {"to": int(element_type(like.dtype))}
    return model.add_node(model.main, f"{value.name}/cast", "Cast", [value], to).outputs[0]
