"""A torch guard to one ONNX graph, checked against torch."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx
import torch
from google.protobuf.message import Message
from onnx import helper, numpy_helper
from torch import Tensor, nn

from oodguard.engine import Engine
from oodguard.errors import ServerError
from oodguard.images import InputSpec, Pixels
from oodguard_training.tensors import to_images

OPSET = 20
CHECKED_BATCH_SIZES = (1, 2, 3, 7)
SMALLEST_HALVED_TENSOR = 1024
# The largest difference from torch, as a share of the outputs' magnitude.
EXACT, HALVED = 1e-3, 5e-2


class ExportError(ServerError):
    """The network cannot be turned into a graph that agrees with it."""

    code = "export_failed"


class _ServedGuard(nn.Module):
    def __init__(self, guard: nn.Module) -> None:
        super().__init__()
        self.guard = guard

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        logits, score = self.guard(to_images(pixels))
        return logits.float(), score.float()


def export_guard(guard: nn.Module, spec: InputSpec, samples: Pixels, *, half: bool) -> bytes:
    """Return the graph `pixels -> (logits, score)`, checked on `samples`.

    With `half`, weights are stored in half precision; the arithmetic stays in single.
    """
    served = _ServedGuard(guard).cpu().eval()
    samples = np.resize(samples, (max(CHECKED_BATCH_SIZES), *samples.shape[1:]))
    with torch.no_grad():
        expected = [output.numpy() for output in served(torch.from_numpy(samples))]
    model = _trace(served, torch.from_numpy(samples[:2]))
    _strip_metadata(model)
    _check(model, spec, samples, expected, EXACT)
    if half:
        _store_in_half(model.graph)
        _check(model, spec, samples, expected, HALVED)
    graph: bytes = model.SerializeToString()
    return graph


def _trace(served: nn.Module, example: Tensor) -> onnx.ModelProto:
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                served,
                (example,),
                input_names=["pixels"],
                output_names=["logits", "score"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ExportError(f"The network cannot be exported to ONNX: {cause}") from error
    assert program is not None
    return program.model_proto


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Silence notes on the exporter's own internals; the check against torch is the verdict."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)


def _strip_metadata(message: Message) -> None:
    """Drop the stack traces that the exporter embeds: they hold this machine's paths."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                _strip_metadata(child)


def _store_in_half(graph: onnx.GraphProto) -> None:
    """Replace each large weight by a half-precision one and a cast, which folds at load."""
    for tensor in graph.initializer:
        weights = numpy_helper.to_array(tensor)
        if weights.dtype != np.float32 or weights.size < SMALLEST_HALVED_TENSOR:
            continue
        if np.abs(weights).max() < np.finfo(np.float16).max:
            name = tensor.name
            tensor.CopyFrom(numpy_helper.from_array(weights.astype(np.float16), f"{name}.half"))
            cast = helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            graph.node.insert(0, cast)


def _check(
    model: onnx.ModelProto,
    spec: InputSpec,
    samples: Pixels,
    expected: list[np.ndarray],
    tolerance: float,
) -> None:
    engine = Engine(model.SerializeToString(), spec, "cpu")
    engine.max_batch = len(samples)
    for size in CHECKED_BATCH_SIZES:
        outputs = engine.run(samples[:size])
        for name, got, wanted in zip(("logits", "score"), outputs, expected, strict=True):
            allowed = tolerance * max(1.0, float(np.abs(wanted).max()))
            if got.shape != wanted[:size].shape or not np.abs(got - wanted[:size]).max() <= allowed:
                raise ExportError(
                    f"The exported graph's {name} differs from torch's in a batch of {size}."
                )
