"""Torch modules to ONNX graphs."""

import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx
import torch
from torch import Tensor, nn

from oodguard.errors import UsageError
from oodguard_training.graphs.editing import OPSET, strip_metadata


class ExportError(UsageError):
    """The network cannot be turned into a graph that agrees with it."""

    code = "export_failed"


def trace(
    module: nn.Module, example: Tensor, source: str, outputs: Sequence[str]
) -> onnx.ModelProto:
    """Export `module`. The batch size is left free, unless `example` is a single row."""
    dynamic = ({0: torch.export.Dim("batch")},) if len(example) > 1 else None
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                module.eval(),
                (example,),
                input_names=[source],
                output_names=list(outputs),
                dynamic_shapes=dynamic,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ExportError(f"The network cannot be exported to ONNX: {_cause(error)}") from error
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    strip_metadata(model)
    return model


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if operator := re.search(r"op='([\w.]+)'", str(error)):
        return f"the operator {operator[1]} has no ONNX form."
    return str(error).strip().partition("\n")[0]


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
