"""What a bundle keeps, in place of the photos, so that classes can be added to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from safetensors.torch import load
from torch import Tensor

from oodguard_training.detectors.summary import Summary
from oodguard_training.fitting.guard import Judge
from oodguard_training.publish import tensor_file

LEVELLING = -1
DETECTOR_PREFIX = "detector."


@dataclass(frozen=True)
class Memory:
    summary: Summary
    detector_state: dict[str, Tensor]
    held_out: Tensor
    """The trunk's rows for photos that nothing was fitted on."""
    held_out_labels: Tensor
    held_out_groups: Tensor
    """0 for the first calibration photos, n for those of the n-th addition, or LEVELLING."""
    class_groups: Tensor

    @classmethod
    def of(cls, judge: Judge, summary: Summary, rows: Tensor, calibration: Sequence[int]) -> Self:
        """`rows` are those of the photos labelled `calibration`, then of any levelling ones."""
        groups, labels = torch.full((len(rows),), LEVELLING), torch.full((len(rows),), -1)
        groups[: len(calibration)] = 0
        labels[: len(calibration)] = torch.tensor(calibration)
        class_groups = torch.zeros(len(summary.gaussians.counts), dtype=torch.long)
        # The detector's own buffers are its settings; its parts are refitted from the summary.
        settings = dict(judge.detector.named_buffers(recurse=False))
        return cls(summary, settings, rows, labels, groups, class_groups)

    def to_file(self) -> bytes:
        return tensor_file(
            {
                **self.summary.to_tensors(),
                **{DETECTOR_PREFIX + name: value for name, value in self.detector_state.items()},
                "held_out": self.held_out,
                "held_out_labels": self.held_out_labels,
                "held_out_groups": self.held_out_groups,
                "class_groups": self.class_groups,
            }
        )

    @classmethod
    def from_file(cls, content: bytes, widths: list[int]) -> Self:
        stored = load(content)
        settings = {
            name.removeprefix(DETECTOR_PREFIX): value
            for name, value in stored.items()
            if name.startswith(DETECTOR_PREFIX)
        }
        rest = ("held_out", "held_out_labels", "held_out_groups", "class_groups")
        return cls(Summary.from_tensors(widths, stored), settings, *(stored[name] for name in rest))
