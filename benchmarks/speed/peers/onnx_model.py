"""Form B: Pillow, and a bundle's own graph in ONNX Runtime."""

import io
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from PIL import Image

from benchmarks.speed.peers.setup import Verdict, verdicts


class OnnxModel:
    def __init__(self, bundle: Path, *, draft: bool) -> None:
        manifest = json.loads((bundle / "manifest.json").read_text())
        spec, self.draft = manifest["input"], draft
        self.size = (spec["width"], spec["height"])
        self.filter = Image.Resampling["BICUBIC" if "bicubic" in spec["decoding"] else "BILINEAR"]
        self.classes, self.threshold = manifest["classes"], manifest["calibration"]["threshold"]
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = ort.InferenceSession(
            bundle / "model.onnx", options, ["CPUExecutionProvider"]
        )

    def prepare(self, photo: bytes) -> NDArray[np.uint8]:
        image = Image.open(io.BytesIO(photo))
        if self.draft:
            image.draft("RGB", self.size)
        # `convert` would copy a photo that is RGB already.
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        return np.asarray(rgb.resize(self.size, self.filter))

    def judge(self, prepared: Sequence[NDArray[np.uint8]]) -> list[Verdict]:
        logits, scores = self.session.run(["logits", "score"], {"pixels": np.stack(prepared)})
        return verdicts(logits, scores, self.classes, self.threshold)
