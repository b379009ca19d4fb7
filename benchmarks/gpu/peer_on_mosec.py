"""The same PyTorch server on mosec: a stage of workers that decode, then one that batches."""

import json
import os
from pathlib import Path
from typing import Any

import mosec
import numpy as np

from benchmarks.speed.peers.reading import PillowReader
from benchmarks.speed.peers.setup import BATCH_WAIT_MS, READY_SUFFIX, SETUP_VARIABLE, verdicts

SETUP = json.loads(os.environ[SETUP_VARIABLE])
MANIFEST = json.loads(Path(SETUP["bundle"], "manifest.json").read_text())


class Decoder(mosec.Worker):
    read = PillowReader(MANIFEST, draft=True)

    def deserialize(self, data: bytes) -> Any:
        return data

    def forward(self, data: Any) -> Any:
        return self.read(data)


class Scorer(mosec.Worker):
    def __init__(self) -> None:
        from benchmarks.gpu.torch_guard import TorchGuard  # The decoders need no torch.

        super().__init__()  # type: ignore[no-untyped-call]
        self.guard = TorchGuard(Path(SETUP["bundle"]), SETUP["device"])
        Path(os.environ["TMPDIR"], f"model{READY_SUFFIX}").touch()

    def forward(self, data: Any) -> Any:
        np.stack(data, out=self.guard.staging[: len(data)])
        outputs = self.guard.run_staged(len(data))
        return verdicts(*outputs, MANIFEST["classes"], MANIFEST["calibration"]["threshold"])


def main() -> None:
    server = mosec.Server()  # type: ignore[no-untyped-call]
    server.append_worker(Decoder, SETUP["decoders"], route="/predict")
    server.append_worker(Scorer, 1, SETUP["batch"], BATCH_WAIT_MS, route="/predict")
    server.run()  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()
