"""A torch guard to one ONNX graph, checked against torch."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from oodguard.images import InputSpec, Pixels
from oodguard.runtime.engine import Engine, Floats
from oodguard_training.export.editing import loop_over_batch, store_in_half
from oodguard_training.export.gradients import trace_with_gradients
from oodguard_training.export.tracing import ExportError, trace
from oodguard_training.tensors import to_images

OUTPUTS = ("logits", "score", "embedding")
CHECKED_BATCH_SIZES = (1, 2, 5)
# The largest difference from torch, as a share of the outputs' magnitude.
EXACT, HALVED = 1e-3, 5e-2


class FromPixels(nn.Module):
    """Puts the graph's uint8 input in front of a module that takes images in [0, 1]."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, pixels: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs: Tensor | tuple[Tensor, ...] = self.module(to_images(pixels))
        if isinstance(outputs, Tensor):
            return outputs.float()
        return tuple(output.float() for output in outputs)


def export_guard(
    guard: nn.Module, spec: InputSpec, samples: Pixels, *, half: bool, gradients: bool = False
) -> bytes:
    """Return the graph `pixels -> (logits, score)`, checked on `samples`.

    With `half`, weights are stored in half precision; the arithmetic stays in single. `gradients`
    says that the guard takes gradients as it runs.
    """
    served, samples = FromPixels(guard).cpu().eval(), checking_batch(samples)
    with torch.no_grad():
        expected = as_outputs(served(torch.from_numpy(samples)))
    tracer = trace_with_gradients if gradients else trace
    model = tracer(served, {"pixels": torch.from_numpy(samples[:2])}, list(expected))

    def checked(tolerance: float) -> bytes:
        whole = loop_over_batch(model) if gradients else model
        return check_graph(whole, spec, samples, expected, tolerance)

    graph = checked(EXACT)
    if half:
        store_in_half(model)
        graph = checked(HALVED)
    return graph


def as_outputs(tensors: Sequence[Tensor]) -> dict[str, Floats]:
    return {name: each.numpy() for name, each in zip(OUTPUTS, tensors, strict=False)}


def checking_batch(samples: Pixels) -> Pixels:
    return np.resize(samples, (max(CHECKED_BATCH_SIZES), *samples.shape[1:]))


def check_graph(
    model: onnx.ModelProto,
    spec: InputSpec,
    samples: Pixels,
    expected: Mapping[str, Floats],
    tolerance: float,
) -> bytes:
    """Return the serialised graph, if it gives the `expected` outputs at several batch sizes."""
    graph: bytes = model.SerializeToString()
    engine = Engine(graph, spec, "cpu")
    engine.max_batch = len(samples)
    for size in CHECKED_BATCH_SIZES:
        outputs = engine.outputs(samples[:size])
        for name, wanted in expected.items():
            got = outputs[name]
            allowed = tolerance * max(0.1, float(np.abs(wanted).max()))
            if got.shape != wanted[:size].shape or not np.abs(got - wanted[:size]).max() <= allowed:
                raise ExportError(
                    f"The exported graph's {name} differs from the network's in a batch of {size}."
                )
    return graph
