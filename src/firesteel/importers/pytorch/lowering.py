"""Which of PyTorch's operators are translated to ONNX, and which are first decomposed."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from torch._export.utils import _collect_all_valid_cia_ops
from torch.export import _patches
from torch.onnx._internal.exporter import _decomp, _registration

from firesteel.importers.pytorch.attention import attention
from firesteel.importers.pytorch.definitions import DEFINITIONS

aten = torch.ops.aten

WHOLE = (
    aten.gru.input,
    aten.instance_norm.default,
    aten.linear.default,
    aten.lstm.input,
    aten.matmul.default,
    aten.scaled_dot_product_attention.default,
    aten.upsample_bicubic2d.vec,
    aten.upsample_bilinear2d.vec,
    aten.upsample_linear1d.vec,
    aten.upsample_nearest1d.vec,
    aten.upsample_nearest2d.vec,
    aten.upsample_nearest3d.vec,
    aten.upsample_trilinear3d.vec,
)
"""The composite operators that stay whole. PyTorch's own definitions serve for all the others."""

# The exporter's functions for these miss a case, and PyTorch has a decomposition that does not.
_INEXACT = {
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten.linalg_vector_norm.default,
    aten.native_batch_norm.default,
}


@cache
def registry() -> Any:
    """The ONNX function of each operator."""
    logging.getLogger(_registration.__name__).addFilter(lambda r: "torchvision" not in r.msg)
    table = _registration.ONNXRegistry.from_torchlib()
    table.register_op(aten.scaled_dot_product_attention.default, attention)
    table.register_op(aten.scalar_tensor.default, _scalar)
    return table


def _scalar(number: Any, dtype: int = -1, **_: Any) -> Any:
    """The exporter's own function rounds every number to float32 on the way."""
    if isinstance(number, int | float):
        is_float = isinstance(number, float)
        number = op.Constant(value=ir.tensor(number, ir.DataType.DOUBLE if is_float else None))
    return op.Cast(number, to=ir.DataType.FLOAT if dtype == -1 else dtype)


@contextmanager
def tracing() -> Iterator[None]:
    """Trace a recurrent layer as a loop, which leaves the sequence's length free."""
    with (
        warnings.catch_warnings(),
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
    ):
        # PyTorch 2.13 warns about its own code.
        warnings.filterwarnings("ignore", ".*(LeafSpec|_flat_weights|_check_is_size)")
        yield


@cache
def decompositions() -> Mapping[Any, Callable[..., Any]]:
    """The definition, in other operators, of each that is not to reach the translation."""
    composite = _collect_all_valid_cia_ops() - set(WHOLE)
    kept = set(_decomp.get_onnx_implemented_overloads(registry())) - composite - _INEXACT
    kept.add(aten.lift_fresh.default)  # The tracer knows a literal tensor by it.
    return _decomp.create_onnx_friendly_decomposition_table(kept) | DEFINITIONS
