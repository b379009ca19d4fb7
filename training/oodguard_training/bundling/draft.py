"""A guard that is exported, but not yet calibrated."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
from torch import nn

from oodguard.bundle import files
from oodguard.calibration import Calibration
from oodguard.images import InputSpec, Pixels
from oodguard.options import Device
from oodguard.runtime.engine import Floats, open_engine
from oodguard.teaching.teacher import Teacher
from oodguard_training.data.loading import run_graph
from oodguard_training.data.photos import Photo, pixel_batches
from oodguard_training.export.guard import export_guard
from oodguard_training.export.optimize.precision import in_half

SAMPLES = 16

Outputs = dict[str, Floats]
Scorer = Callable[[Sequence[Photo], str], Outputs]


@dataclass(frozen=True, eq=False)
class Graphs:
    """`score` gives the main graph's outputs on photos, with a description for the progress bar."""

    files: Mapping[str, bytes]
    score: Scorer


@dataclass(frozen=True, eq=False)
class Draft:
    files: Mapping[str, bytes]
    classes: Sequence[str]
    spec: InputSpec
    method: str
    architecture: Mapping[str, Any] | None
    provenance: Mapping[str, Any]
    fitted: set[int]
    """The `pixel_digest` of each image that shaped the guard."""
    samples: Pixels
    """A few in-distribution photos."""
    outlier_scores: Mapping[str, Floats] = field(default_factory=dict)
    """Of photos that it should reject, by kind. Synthetic frames are added."""
    rejects_far_outliers: bool = True
    teach: Callable[[Teacher], Calibration] | None = None
    """Gives the calibration its lessons. It needs the features file."""
    left_out: Collection[str] = ()
    """Files that the bundle is to go without."""


def export_whole(
    guard: nn.Module,
    spec: InputSpec,
    samples: Pixels,
    device: Device,
    *,
    half: bool,
    gradients: bool = False,
) -> Graphs:
    """Trace a guard in one piece. This moves it to the CPU, in eval mode."""
    model = export_guard(guard, spec, samples, half=half, gradients=gradients)
    graphs = {files.MODEL: model}
    if not (half or gradients):
        graphs[files.CUDA_HALF] = in_half(onnx.load_from_string(model)).SerializeToString()
    # Torch may have had a GPU where ONNX Runtime has none, and that must not lose the work.
    engine = open_engine({files.MODEL: lambda: model}, spec, "cpu" if device == "cpu" else "auto")[
        0
    ]
    return Graphs(
        graphs, lambda photos, title: run_graph(engine, pixel_batches(photos, spec, title))
    )
