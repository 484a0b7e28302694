"""The placement of an engine that takes pictures."""

from __future__ import annotations

from typing import Any

from firesteel.format.manifest import PictureSpec, TensorSpec
from firesteel.runtime import picture_inputs
from firesteel.runtime.context import Shapes
from firesteel.runtime.placement import Placement


class PicturePlacement(Placement):
    """Callers speak of the manifest's `arguments`, and native code of its `inputs`."""

    def tensors(self, inputs: Any) -> list[Any]:
        tensors = picture_inputs.native_inputs(inputs, self.arguments, self.device)
        memories = {spec.name for spec in self.image.manifest.pictures}
        return [
            x if spec.name in memories else self._conformed(x, spec)
            for x, spec in zip(tensors, self.inputs, strict=True)
        ]

    def measure(self, shapes: Shapes) -> tuple[list[tuple[int, ...] | None], int]:
        return super().measure(picture_inputs.native_shapes(shapes, self.arguments))

    def _shape(self, x: Any, spec: TensorSpec) -> tuple[int, ...]:
        if not isinstance(spec, PictureSpec):
            return super()._shape(x, spec)
        return picture_inputs.dense_shape(x, spec)
