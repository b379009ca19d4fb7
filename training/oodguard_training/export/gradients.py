"""Exporting a module that takes gradients as it runs.

ONNX has no gradient operators, so the backward pass is recorded as ordinary torch operators, and
those that exist only for autograd are rewritten as their forward equivalents.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from oodguard_training.export.tracing import ExportError, trace

aten = torch.ops.aten
Pair = list[int]


def trace_with_gradients(
    module: nn.Module, examples: Mapping[str, Tensor], outputs: Sequence[str]
) -> onnx.ModelProto:
    """Export `module` for a batch of one. Its weights must be frozen."""
    single = {name: example[:1] for name, example in examples.items()}
    rewrites: dict[Any, Any] = {
        operator: rewrite
        for operator, rewrite in torch._decomp.decomposition_table.items()
        if "backward" in str(operator)
    }
    rewrites |= {
        aten.convolution_backward.default: _convolution_backward,
        aten.avg_pool2d_backward.default: _average_pool_backward,
        aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
    }
    with sdpa_kernel(SDPBackend.MATH):  # fused attention hides its backward pass
        recorded = make_fx(module, rewrites)(*single.values())
    recorded.graph.eliminate_dead_code()
    recorded.recompile()
    for node in recorded.graph.nodes:
        if node.op == "call_function" and "backward" in str(node.target):
            raise _no_onnx_form(str(node.target))
    return trace(recorded, single, outputs)


def _no_onnx_form(operator: str) -> ExportError:
    return ExportError(
        f"This detector needs the network's gradient inside the graph, and the operator "
        f"{operator} has no ONNX form. Choose a detector that takes no gradient step."
    )


def _spread(
    gradient: Tensor,
    inputs: Tensor,
    weight: Tensor,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
) -> Tensor:
    """The gradient of a convolution is the transposed convolution, padded to the input's size."""
    stride, padding, dilation = (
        list(pair) * (2 // len(pair)) for pair in (stride, padding, dilation)
    )
    spread = functional.conv_transpose2d(gradient, weight, None, stride, 0, 0, groups, dilation)
    (top, left), (height, width) = padding, inputs.shape[2:]
    bottom, right = height + top - spread.shape[2], width + left - spread.shape[3]
    spread = functional.pad(spread, (0, max(right, 0), 0, max(bottom, 0)))
    return spread[:, :, top : top + height, left : left + width]


def _convolution_backward(
    gradient: Tensor,
    inputs: Tensor,
    weight: Tensor,
    _bias: object,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    transposed: bool,
    _output_padding: Pair,
    groups: int,
    _wanted: object,
) -> tuple[Tensor, None, None]:
    if transposed or inputs.ndim != 4:
        raise _no_onnx_form("aten.convolution_backward, other than of a plain 2D convolution,")
    return _spread(gradient, inputs, weight, stride, padding, dilation, groups), None, None


def _average_pool_backward(
    gradient: Tensor,
    inputs: Tensor,
    kernel: Pair,
    stride: Pair,
    padding: Pair,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    channels, kernel = inputs.shape[1], list(kernel) * (2 // len(kernel))
    stride, ones = stride or kernel, inputs.new_ones(channels, 1, *kernel)
    # Windows at the edge may average over fewer cells; pooling ones shows each window's share.
    cells = torch.ones_like(inputs[:, :1])
    arguments = (kernel, stride, padding, ceil_mode, count_padding)
    if divisor is not None or (ceil_mode and any(size % 2 for size in inputs.shape[2:])):
        raise _no_onnx_form("aten.avg_pool2d_backward, with ragged windows,")
    covered = functional.conv2d(cells, ones[:1], None, stride, padding)
    share = functional.avg_pool2d(cells, *arguments) / covered
    return _spread(gradient * share, inputs, ones, stride, padding, [1], channels)


def _max_pool_backward(gradient: Tensor, inputs: Tensor, *arguments: Any) -> Tensor:
    winners = arguments[-1]
    flat = torch.zeros_like(inputs).flatten(2)
    return flat.scatter_add(2, winners.flatten(2), gradient.flatten(2)).view_as(inputs)
