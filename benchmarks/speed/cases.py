"""What is served, to whom it is compared, and the ratio that is the target."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed import inputs
from benchmarks.speed.peers.setup import Form, has_bf16
from oodguard.runtime.machine import usable_cores
from oodguard_training.fitting.config import PresetName

PHOTOS, CAMERA_PHOTOS = 400, 12
MOST_CONNECTIONS = 256
LOAD_SHARE = 0.7  # Of the best peer's capacity, in the open loop.
P99_TARGET = 0.5
LIMIT_TARGET = 0.9  # Of decoding and the graph alone, for each preset.
FORM_NAMES = {"A": "PyTorch", "B": "our graph", "B-draft": "our graph, draft"}


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    preset: PresetName | None
    targets: dict[Form, float | None]  # Times the best peer of that form; None is only shown.
    batch: int  # What peers try as a worker's dynamic batch.

    @property
    def connections(self) -> int:
        """Enough for every worker to have one batch in hand and another waiting."""
        return min(2 * self.batch * usable_cores(), MOST_CONNECTIONS)

    def photos(self, data: Path, work: Path) -> list[bytes]:
        if self.name == "12mp":
            return inputs.camera_photos(data, work / "12mp", CAMERA_PHOTOS)
        folder = inputs.CLOTHING if self.preset else inputs.CIFAR
        return inputs.contents(inputs.sample(data / folder, PHOTOS))


CASES = {
    case.name: case
    for case in (
        Case("fast", "fast, 400 px", "fast", {"A": 2, "B": 1.5 if has_bf16() else 1}, batch=8),
        Case("balanced", "balanced, 400 px", "balanced", {"A": 2}, batch=4),
        Case("best", "best, 400 px", "best", {"A": 2}, batch=4),
        Case("max", "max, 400 px", "max", {"A": 2}, batch=2),
        Case("12mp", "fast, 12 MP", "fast", {"B": 3.5, "B-draft": None}, batch=2),
        Case("32px", "small network, 32 px", None, {"B": 0.8}, batch=16),
    )
}
