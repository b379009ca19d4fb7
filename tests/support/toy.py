"""A bundle whose answers can be worked out by hand.

The logits are a tenth of the channel means, and the score is the mean of all pixels. A black
image scores NaN. The calibration scores are 1 to 199, so γ lies just above 190.
"""

import numpy as np
import onnx.parser
import safetensors.numpy

from oodguard.bundle import files as bundle
from oodguard.bundle.manifest import CalibrationRecord, Manifest, Probe
from oodguard.bundle.writing import write_bundle
from oodguard.calibration import Calibration
from oodguard.images import InputSpec, decode, pixel_digest
from tests.support.pictures import scene

SPEC = InputSpec(height=16, width=16)
CLASSES = ["red", "green", "blue"]
SCORES = np.arange(1.0, 200.0)
FITTED_PHOTO = scene(12345)
GRAPH = """
<ir_version: 9, opset_import: ["": 17]>
toy (uint8[N, 16, 16, 3] pixels) => (float[N, 3] logits, float[N] score)
<float ten = {10.0}> {
    values = Cast<to = 1>(pixels)
    channels = ReduceMean<axes = [1, 2], keepdims = 0>(values)
    logits = Div(channels, ten)
    mean = ReduceMean<axes = [1], keepdims = 0>(channels)
    one = Div(mean, mean)
    score = Mul(mean, one)
}
"""
# The same, but black scores 0, and the means of the rows are an embedding.
FINITE_GRAPH = (
    GRAPH.replace("float[N] score", "float[N] score, float[N, 16] embedding")
    .replace("one = Div(mean, mean)", "embedding = ReduceMean<axes = [2, 3], keepdims = 0>(values)")
    .replace("Mul(mean, one)", "Identity(mean)")
)


def probes_at(levels):
    return [
        Probe(score=level, tolerance=0.5, logits=[level / 10] * 2, logit_tolerance=0.1)
        for level in levels
    ]


def write_toy_bundle(
    path,
    classes=CLASSES,
    scores=SCORES,
    overwrite=False,
    graph=GRAPH,
    class_counts=None,
    probe_levels=(),
    variants=None,
    fitted=(FITTED_PHOTO,),
    bank=None,
    cpu_variants=None,
):
    """Probes are flat grey images, each of which scores its own level."""
    fitted = np.array([pixel_digest(decode(photo, SPEC)) for photo in fitted], np.uint64)
    files = {
        bundle.MODEL: onnx.parser.parse_model(graph).SerializeToString(),
        bundle.SCORES: bundle.array_file(scores),
        bundle.FITTED: bundle.array_file(fitted),
    }
    for name, text in (variants or {}).items():
        files[name] = onnx.parser.parse_model(text).SerializeToString()
    if bank is not None:
        files[bundle.FEATURES] = safetensors.numpy.save({"bank": bank.astype(np.float16)})
    if probe_levels:
        probes = np.stack([np.full((16, 16, 3), level, np.uint8) for level in probe_levels])
        files[bundle.PROBES] = bundle.array_file(probes)
    threshold = Calibration.at_rate(scores, 0.05).threshold
    manifest = Manifest(
        name=path.name,
        classes=classes,
        input=SPEC,
        method="brightness",
        calibration=CalibrationRecord(
            threshold=threshold, reject_rate=0.05, n=len(scores), class_counts=class_counts
        ),
        score_tolerance=1e-3,
        probes=probes_at(probe_levels),
        cpu_variants=cpu_variants or {},
        cuda_variants=list(variants or {}),
        checksums={name: bundle.checksum(content) for name, content in files.items()},
        provenance={},
    )
    return write_bundle(path, manifest, files, overwrite=overwrite).path
