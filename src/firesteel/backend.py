"""The standard `onnx.backend` interface. Keywords of `prepare` go to `firesteel.build`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from firesteel import compiler
from firesteel.errors import InputError, TargetError
from firesteel.runtime import Engine


class BackendRep(base.BackendRep):
    """A model that is built and ready to run."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._outputs = base.namedtupledict("Outputs", [spec.name for spec in engine.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on a mapping by name, a list in the model's order, or the one array."""
        if not isinstance(inputs, Mapping):
            names = [spec.name for spec in self.engine.inputs]
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names):
                raise InputError(f"the model takes the inputs {names}, but got {len(values)}")
            inputs = dict(zip(names, values, strict=True))
        results = self.engine.run(inputs, **kwargs)
        return self._outputs(*(results[spec.name] for spec in self.engine.outputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise TargetError(f"the ONNX backend runs on 'CPU', not on {device!r}")
        # ONNX's own test runner passes each case's tolerances along.
        options = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}
        return BackendRep(compiler.build(model, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, in the newest opset unless `opset_version` gives another."""
        if not isinstance(inputs, Mapping):
            names = list(filter(None, node.input))
            if len(inputs) != len(names):
                raise InputError(f"the node takes the inputs {names}, but got {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(x) for name, x in inputs.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        version: Any = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, results),
            opset_imports=[helper.make_opsetid(node.domain, version)],
        )
        return cls.prepare(model, device, **kwargs).run(arrays)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
