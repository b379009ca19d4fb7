"""The names of a bundle's files, and how their content is encoded."""

import hashlib
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

MANIFEST = "manifest.json"
MODEL = "model.onnx"
SCORES = "calibration_scores.npy"
FITTED = "fitted_hashes.npy"
PROBES = "probes.npy"
CUDA_HALF = "model.fp16.onnx"
WEIGHTS = "weights.safetensors"
FEATURES = "features.safetensors"
CERTIFIED = "certified.safetensors"
ANSWERS = "calibration_answers.npy"
OUTLIER_SCORES = "outlier_scores.npy"
LESSONS = "lessons.safetensors"
TAUGHT_SCORE = "taught_score.safetensors"
# Older bundles lack these, but one that lists them cannot do without them.
REQUIRED_IF_LISTED = (PROBES, ANSWERS, OUTLIER_SCORES, LESSONS, TAUGHT_SCORE)
OPTIONAL = (*REQUIRED_IF_LISTED, CUDA_HALF, WEIGHTS, FEATURES, CERTIFIED)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def array_file(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()
