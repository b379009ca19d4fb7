"""The last step of every job: export a torch guard, calibrate its graph, write the bundle."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save
from torch import nn

from oodguard import bundle as files
from oodguard.bundle import Bundle, array_file, checksum, write_bundle
from oodguard.calibration import Calibration
from oodguard.engine import Engine, Floats
from oodguard.images import InputSpec, Pixels
from oodguard.manifest import Architecture, CalibrationRecord, Manifest
from oodguard.options import DEFAULT_REJECT_RATE, Device
from oodguard.text import printable
from oodguard_training.export import export_guard
from oodguard_training.loading import parallel_map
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
    calibrated = Calibration.at_rate(scores, reject_rate, confidence)

    contents = {
        files.MODEL: model,
        files.SCORES: array_file(calibrated.scores),
        files.FITTED: array_file(np.unique(np.fromiter(fitted, np.uint64))),
    }
    if not serving_only:
        contents[files.WEIGHTS] = _weights_file(guard, half=half)
    manifest = Manifest(
        name=printable(output.resolve().name),
        classes=list(classes),
        input=spec,
        method=method,
        calibration=CalibrationRecord(
            threshold=calibrated.threshold,
            reject_rate=reject_rate,
            confidence=confidence,
            n=len(scores),
            class_counts=np.bincount(logits.argmax(1), minlength=len(classes)).tolist(),
        ),
        score_tolerance=_score_tolerance(scores),
        checksums={name: checksum(content) for name, content in contents.items()},
        architecture=Architecture.model_validate(architecture),
        provenance={**provenance, "versions": {name: version(name) for name in LIBRARIES}},
    )
    bundle = write_bundle(output, manifest, contents, overwrite=overwrite)
    return Published(bundle, engine, logits, scores)


def run_graph(engine: Engine, batches: Iterable[Pixels]) -> tuple[Floats, Floats]:
    """Return the served logits and scores of all batches, using every core."""
    logits, scores = zip(*parallel_map(engine.run, batches, 2 * engine.streams), strict=True)
    return np.concatenate(logits), np.concatenate(scores)


def _score_tolerance(scores: Floats) -> float:
    """A thousandth of the scores' spread, plus what single precision loses at their size."""
    return float(1e-3 * scores.std() + 1e-4 * np.abs(scores).max())


def _weights_file(guard: nn.Module, *, half: bool) -> bytes:
    def stored(tensor: Any) -> Any:
        halved = half and tensor.is_floating_point() and tensor.ndim > 1
        return (tensor.half() if halved else tensor).contiguous().clone()

    return save({name: stored(tensor) for name, tensor in guard.state_dict().items()})
