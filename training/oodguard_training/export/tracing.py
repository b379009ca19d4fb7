"""Torch modules to ONNX graphs."""

import io
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx
import torch
from torch import Tensor, nn

from oodguard.errors import UsageError
from oodguard_training.export.editing import IR_VERSION, OPSET, gather_weights, strip_metadata


class ExportError(UsageError):
    """The network cannot be turned into a graph that agrees with it."""

    code = "export_failed"


def trace(
    module: nn.Module, examples: Mapping[str, Tensor], outputs: Sequence[str]
) -> onnx.ModelProto:
    """Export `module`. The batch size is left free, unless the examples are single rows."""
    inputs, batch = tuple(examples.values()), {0: torch.export.Dim("batch")}
    dynamic = (batch,) * len(inputs) if len(inputs[0]) > 1 else None
    try:
        with quietly():
            program = torch.onnx.export(
                module.eval(),
                inputs,
                input_names=list(examples),
                output_names=list(outputs),
                dynamic_shapes=dynamic,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ExportError(f"The network cannot be exported to ONNX: {_cause(error)}") from error
    model: onnx.ModelProto = program.model_proto  # type: ignore[union-attr]
    strip_metadata(model)
    return model


def trace_plain(
    module: nn.Module, examples: Mapping[str, Tensor], outputs: Sequence[str]
) -> onnx.ModelProto:
    """As `trace`, in a tenth of the time, for a module known never to branch on its input.

    TorchScript's exporter would record one branch without a word. It is also deprecated, so
    wherever it fails, `trace` takes over.
    """
    file = io.BytesIO()
    try:
        with quietly():
            torch.onnx.export(
                module.eval(),
                tuple(examples.values()),
                file,  # type: ignore[arg-type]
                input_names=list(examples),
                output_names=list(outputs),
                dynamic_axes={name: {0: "batch"} for name in (*examples, *outputs)},
                opset_version=OPSET,
                dynamo=False,
            )
    except Exception:
        return trace(module, examples, outputs)
    model = onnx.load_from_string(file.getvalue())
    model.ir_version = IR_VERSION
    gather_weights(model)
    strip_metadata(model)
    return model


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if operator := re.search(r"op='([\w.]+)'", str(error)):
        return f"the operator {operator[1]} has no ONNX form."
    return str(error).strip().partition("\n")[0]


@contextmanager
def quietly() -> Iterator[None]:
    """Silence a library's notes on its own internals; what counts is the check against torch."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
