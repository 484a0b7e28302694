"""The backend of `torch.compile`.

Dynamo hands over one graph for each stretch between graph breaks. AOTAutograd traces that into
plain operators that change nothing, and at each call copies results into the tensors that the
model changes in place.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._export.utils import _special_op_to_preserve_cia
from torch.export.exported_program import _override_composite_implicit_decomp

from firesteel.errors import OptionError, UnsupportedError
from firesteel.importers.pytorch import lowering
from firesteel.integrations.torch.boundary import Boundary

_OPTIONS = ("precision", "layers", "options", "operators", "threads")


def backend(
    module: Any,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one graph. `options` has keywords of `fs.build` and `fs.load`. Each `mode` chooses
    among Inductor's settings, and means nothing here."""
    options = dict(options or {})
    for name in options.keys() - _OPTIONS:
        raise OptionError(f"there is no option {name!r}. The options are: {', '.join(_OPTIONS)}")
    tracked, changed = _with_gradients(module, example_inputs)
    last_mode = _without_grad_modes(module)
    compile_ = aot_autograd(
        fw_compiler=partial(Boundary, options=options), decompositions=lowering.decompositions()
    )
    whole = dict.fromkeys(lowering.WHOLE, _special_op_to_preserve_cia)
    with torch.no_grad(), _override_composite_implicit_decomp(whole):
        compiled = compile_(module, example_inputs)
    if not (tracked or changed) and last_mode in (None, torch.is_grad_enabled()):
        return compiled
    anchor = torch.zeros((), requires_grad=True)

    def run(*inputs: Any) -> Sequence[Any]:
        with torch.no_grad():
            outputs = list(compiled(*inputs))
        with torch.enable_grad():
            for n in tracked:
                outputs[n] = _NoBackward.apply(outputs[n].detach(), anchor)
            for n in changed:
                _NoBackward.apply(inputs[n], anchor)
        if last_mode is not None:
            torch.set_grad_enabled(last_mode)
        return outputs

    return run


class _NoBackward(torch.autograd.Function):
    """Marks a result, so that a training loop fails instead of learning nothing."""

    @staticmethod
    def forward(context: Any, result: Any, anchor: Any) -> Any:
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        raise UnsupportedError(
            'backend="firesteel" is for inference, and computes no gradients. Train with the '
            "original module: the compiled one shares its weights, and follows their changes"
        )


def _with_gradients(module: Any, inputs: Sequence[Any]) -> tuple[list[int], list[int]]:
    """The outputs, and the inputs that are changed in place, that PyTorch would differentiate."""

    def traced(node: Any) -> Any:
        return getattr(node, "meta", {}).get("example_value")

    def is_computed(node: Any) -> bool:
        return isinstance(traced(node), torch.Tensor) and traced(node).grad_fn is not None

    outputs, placeholders = (
        module.graph.output_node().args[0],
        module.graph.find_nodes(op="placeholder"),
    )
    changed = [
        n
        for n, (node, given) in enumerate(zip(placeholders, inputs, strict=True))
        if is_computed(node) and traced(node)._version > given._version
    ]
    return [n for n, node in enumerate(outputs) if is_computed(node)], changed


def _without_grad_modes(module: Any) -> bool | None:
    """Drop the switches of `no_grad` and `enable_grad`, and return the mode that the last sets."""
    mode = None
    for node in module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
        (mode,) = node.args
        module.graph.erase_node(node)
    module.recompile()
    return mode
