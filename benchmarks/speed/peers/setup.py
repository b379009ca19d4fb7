"""What a peer's processes are told, and the model that they build from it."""

import json
import os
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


@dataclass(frozen=True)
class Settings:
    workers: int
    threads: int
    batch: int
    fast_queue: bool = False  # LitServe's ZeroMQ transport.

    def __str__(self) -> str:
        queue = ", fast queue" if self.fast_queue else ""
        return f"{self.workers} × {self.threads}, batch {self.batch}{queue}"


class Model(Protocol):
    def prepare(self, photo: bytes) -> Any: ...

    def judge(self, prepared: Sequence[Any]) -> list[Verdict]: ...


def given_settings() -> Settings:
    return Settings(**json.loads(os.environ[SETUP_VARIABLE])["settings"])


def load_model() -> Model:
    """Build this worker's model, and leave a mark so that no load comes before all are ready."""
    setup, threads = json.loads(os.environ[SETUP_VARIABLE]), given_settings().threads
    model: Model
    if setup["form"] == "A":
        from benchmarks.speed.peers.torch_model import TorchModel

        model = TorchModel(Path(setup["model"]), threads)
    else:
        from benchmarks.speed.peers.onnx_model import OnnxModel

        model = OnnxModel(Path(setup["model"]), threads, draft=setup["form"] == "B-draft")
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
