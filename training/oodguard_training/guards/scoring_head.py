"""The scoring head: from a row of features to logits, an OOD score and an embedding."""

from typing import Any, Self

from torch import Tensor, nn
from torch.nn import functional

from oodguard_training.detectors.base import Features, detector_class
from oodguard_training.guards.linear_head import LinearHead
from oodguard_training.guards.offsets import ClassOffsets, NewClassOffsets


class ScoringHead(nn.Module):
    """With no linear `head`, the rows end in a classifier's logits, which pass through."""

    def __init__(self, detector: str, widths: list[int], layer_count: int | None = None) -> None:
        super().__init__()
        self.method, self.widths = detector, widths
        kind = detector_class(detector)
        self.detector = kind(layer_count or (1 if kind.needs.layers == "final" else len(widths)))
        self.head: LinearHead | None = None
        self.class_offsets: ClassOffsets | None = None
        self.new_class_offsets: NewClassOffsets | None = None

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """An empty one of the shape that a manifest describes."""
        empty = cls(record["detector"], record["widths"], record["layer_count"])
        empty.head = LinearHead() if record["head"] else None
        empty.class_offsets = ClassOffsets() if record["levels"] else None
        empty.new_class_offsets = NewClassOffsets() if record["allowances"] else None
        return empty

    def record(self) -> dict[str, Any]:
        return {
            "detector": self.method,
            "widths": self.widths,
            "layer_count": self.detector.layer_count,
            "head": self.head is not None,
            "levels": self.class_offsets is not None,
            "allowances": self.new_class_offsets is not None,
        }

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.read(rows)
        return self.outputs(features, self.detector(features))

    def outputs(self, features: Features, score: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        for offsets in filter(None, (self.class_offsets, self.new_class_offsets)):
            score = offsets(score, features.logits)
        return features.logits, score, functional.normalize(features.layers[-1])

    def layers(self, rows: Tensor) -> list[Tensor]:
        return list(rows[:, : sum(self.widths)].split(self.widths, dim=1))

    def read(self, rows: Tensor) -> Features:
        return self.read_parts([*self.layers(rows), rows[:, sum(self.widths) :]])

    def read_parts(self, parts: list[Tensor]) -> Features:
        layers = parts[: len(self.widths)]
        if self.head is None:
            return Features(layers, parts[-1], layers[-1])
        directions = functional.normalize(layers[-1])
        return Features(layers, self.head(directions), directions)
