"""What a peer's processes are told, and the model that they build from it."""

import json
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Form = Literal["A", "B", "B-draft"]
Verdict = dict[str, Any]

SETUP_VARIABLE = "PEER_SETUP"
READY_SUFFIX = ".ready"
BATCH_WAIT_MS = 2
TIMEOUT_SECONDS = 180
TOP_K = 5
FEATURES = {
    "AVX2": {"avx2"},
    "AVX-512": {"avx512f"},
    "VNNI": {"avx512_vnni", "avx_vnni"},
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "AMX": {"amx_tile"},
}


@dataclass(frozen=True)
class Settings:
    """A worker has one thread."""

    workers: int
    batch: int
    fast_queue: bool = False  # LitServe's ZeroMQ transport.

    def __str__(self) -> str:
        queue = ", fast queue" if self.fast_queue else ""
        return f"{self.workers} workers, batch {self.batch}{queue}"


class Model(Protocol):
    def prepare(self, photo: bytes) -> Any: ...

    def judge(self, prepared: Sequence[Any]) -> list[Verdict]: ...


def processor() -> tuple[str, list[str]]:
    """Its name, and those of its features that decide a network's speed."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    fields = {name.strip(): value.strip() for name, _, value in lines}
    flags = set(fields.get("flags", fields.get("Features", "")).split())
    features = [name for name, signs in FEATURES.items() if signs & flags]
    return fields.get("model name", platform.machine()), features


def describe_processor() -> str:
    name, features = processor()
    return f"{name} ({', '.join(features) or 'no wide vectors'})"


def has_bf16() -> bool:
    return "bf16" in processor()[1]


def given_settings() -> Settings:
    return Settings(**json.loads(os.environ[SETUP_VARIABLE])["settings"])


def load_model() -> Model:
    """Build this worker's model, and leave a mark so that no load comes before all are ready."""
    setup = json.loads(os.environ[SETUP_VARIABLE])
    model: Model
    if setup["form"] == "A":
        from benchmarks.speed.peers.torch_model import TorchModel

        model = TorchModel(Path(setup["model"]))
    else:
        from benchmarks.speed.peers.onnx_model import OnnxModel

        model = OnnxModel(Path(setup["model"]), draft=setup["form"] == "B-draft")
    Path(os.environ["TMPDIR"], f"{os.getpid()}{READY_SUFFIX}").touch()
    return model


def verdicts(
    logits: NDArray[Any], scores: NDArray[Any], classes: Sequence[str], threshold: float
) -> list[Verdict]:
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = (weights / weights.sum(axis=1, keepdims=True)).tolist()
    rankings = np.argsort(-logits, axis=1)[:, :TOP_K].tolist()
    return [
        {
            "label": classes[ranking[0]],
            "confidence": row[ranking[0]],
            "predictions": [{"label": classes[at], "probability": row[at]} for at in ranking],
            "ood_score": score,
            "threshold": threshold,
            "rejected": score >= threshold,
        }
        for row, ranking, score in zip(probabilities, rankings, scores.tolist(), strict=True)
    ]
