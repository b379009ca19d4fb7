"""The last step of every job: export a torch guard, calibrate its graph, write the bundle."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from safetensors.torch import save
from torch import Tensor, nn

from oodguard.bundle import Bundle, files
from oodguard.bundle.files import array_file, checksum
from oodguard.bundle.manifest import Architecture, CalibrationRecord, Manifest
from oodguard.bundle.writing import write_bundle
from oodguard.calibration import Calibration
from oodguard.images import InputSpec, Pixels
from oodguard.options import DEFAULT_REJECT_RATE, Device
from oodguard.runtime.engine import Engine, Floats
from oodguard.text import printable
from oodguard_training.export import export_guard
from oodguard_training.graphs.precision import in_half
from oodguard_training.loading import run_graph
from oodguard_training.probing import measure_consistency
from oodguard_training.progress import say

LIBRARIES = ("oodguard", "torch", "timm", "pillow")


@dataclass(frozen=True, eq=False)
class Published:
    """The new bundle, its running graph, and that graph's outputs on the calibration images."""

    bundle: Bundle
    engine: Engine
    logits: Floats
    scores: Floats


def publish(
    guard: nn.Module,
    output: Path,
    *,
    classes: Sequence[str],
    spec: InputSpec,
    method: str,
    calibration: Iterable[Pixels],
    fitted: Iterable[int],
    architecture: Mapping[str, Any],
    provenance: Mapping[str, Any],
    reject_rate: float = DEFAULT_REJECT_RATE,
    confidence: float | None = None,
    device: Device = "auto",
    half: bool = False,
    serving_only: bool = False,
    overwrite: bool = False,
) -> Published:
    """Turn `guard` into a bundle at `output`. This moves `guard` to the CPU, in eval mode.

    `calibration` yields uint8 batches, from the shipped decoder, of images used for nothing else.
    `fitted` holds the `pixel_digest` of each image that shaped the guard.
    """
    say("Exporting to ONNX and checking the graph against torch")
    batches = iter(calibration)
    first = next(batches)
    model = export_guard(guard, spec, first, half=half)
    engine = Engine(model, spec, "cpu" if device == "cpu" else "auto")
    logits, scores = run_graph(engine, chain([first], batches))
    contents = {files.MODEL: model}
    if not half:
        contents[files.CUDA_HALF] = in_half(onnx.load_from_string(model)).SerializeToString()
    if not serving_only:
        contents[files.WEIGHTS] = tensor_file(guard.state_dict(), half=half)
    bundle = write_calibrated(
        output,
        contents,
        Calibration.at_rate(scores, reject_rate, confidence),
        classes=classes,
        spec=spec,
        method=method,
        logits=logits,
        samples=first,
        fitted=fitted,
        architecture=architecture,
        provenance=provenance,
        overwrite=overwrite,
    )
    return Published(bundle, engine, logits, scores)


def write_calibrated(
    output: Path,
    contents: Mapping[str, bytes],
    calibration: Calibration,
    *,
    classes: Sequence[str],
    spec: InputSpec,
    method: str,
    logits: Floats | None,
    samples: Pixels,
    fitted: Iterable[int],
    architecture: Mapping[str, Any],
    provenance: Mapping[str, Any],
    overwrite: bool,
) -> Bundle:
    """Write a graph and its γ as a bundle.

    `logits` give the mix of classes to expect, if known. `samples` are a few held-out photos.
    """
    engine = Engine(contents[files.MODEL], spec, "cpu")
    consistency = measure_consistency(engine, spec, calibration.scores, samples)
    contents = {
        **contents,
        files.PROBES: array_file(consistency.pixels),
        files.SCORES: array_file(calibration.scores),
        files.FITTED: array_file(np.unique(np.fromiter(fitted, np.uint64))),
    }
    counts = None if logits is None else np.bincount(logits.argmax(1), minlength=len(classes))
    manifest = Manifest(
        name=printable(output.resolve().name),
        classes=list(classes),
        input=spec,
        method=method,
        calibration=CalibrationRecord(
            threshold=calibration.threshold,
            reject_rate=calibration.reject_rate,
            confidence=calibration.confidence,
            n=len(calibration.scores),
            class_counts=None if counts is None else counts.tolist(),
        ),
        score_tolerance=consistency.tolerance,
        probes=consistency.probes,
        cuda_variants=[files.CUDA_HALF] if files.CUDA_HALF in contents else [],
        checksums={name: checksum(content) for name, content in contents.items()},
        architecture=Architecture.model_validate_json(json.dumps(architecture)),
        provenance={**provenance, "versions": {name: version(name) for name in LIBRARIES}},
    )
    return write_bundle(output, manifest, contents, overwrite=overwrite)


def tensor_file(tensors: Mapping[str, Tensor], *, half: bool = False) -> bytes:
    def stored(tensor: Tensor) -> Tensor:
        halved = half and tensor.is_floating_point() and tensor.ndim > 1
        return (tensor.half() if halved else tensor).contiguous().clone()

    return save({name: stored(tensor) for name, tensor in tensors.items()})
