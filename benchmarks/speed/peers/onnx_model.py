"""Form B: Pillow, and a bundle's own graph in ONNX Runtime."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from benchmarks.speed.peers.reading import PillowReader
from benchmarks.speed.peers.setup import Verdict, verdicts


class OnnxModel:
    def __init__(self, bundle: Path, *, draft: bool) -> None:
        manifest = json.loads((bundle / "manifest.json").read_text())
        self.read = PillowReader(manifest, draft=draft)
        self.classes, self.threshold = manifest["classes"], manifest["calibration"]["threshold"]
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = ort.InferenceSession(
            bundle / "model.onnx", options, ["CPUExecutionProvider"]
        )

    def prepare(self, photo: bytes) -> NDArray[np.uint8]:
        return self.read(photo)

    def judge(self, prepared: Sequence[NDArray[np.uint8]]) -> list[Verdict]:
        logits, scores = self.session.run(["logits", "score"], {"pixels": np.stack(prepared)})
        return verdicts(logits, scores, self.classes, self.threshold)
