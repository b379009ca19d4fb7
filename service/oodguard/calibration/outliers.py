"""The other side of γ: the reference outliers that it lets in, and when that is too many."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from oodguard.calibration.conformal import Calibration
from oodguard.calibration.frames import synthetic_frames
from oodguard.errors import LetsInTooMuchError, listing
from oodguard.images import InputSpec, Pixels

BLANK, LEFT_OUT, OUTLIERS = "blank", "left_out_classes", "outliers"
DESCRIPTIONS = {
    BLANK: "blank frames",
    "noise": "noise frames",
    "patterns": "patterned frames",
    LEFT_OUT: "photos of left-out classes",
    OUTLIERS: "your outliers",
}
PHOTO_KINDS = frozenset({LEFT_OUT, OUTLIERS})
MOST_BLANK_ACCEPTED = 0.1
# Photos score so near γ that the luck of a small calibration set moves their share this much.
LARGE_RISE, RISE_BEYOND_LUCK, NEARLY_ALL = 0.15, 0.4, 0.98
BY_CHANCE, LARGE_SHIFT, MOST = 0.01, 0.75, 0.9


@dataclass(frozen=True, eq=False)
class ReferenceOutliers:
    """Scores of images that should be rejected, by kind."""

    scores: Mapping[str, NDArray[Any]]

    @classmethod
    def of_frames(
        cls, score: Callable[[Pixels], NDArray[Any]], spec: InputSpec, **photos: NDArray[Any]
    ) -> Self:
        frames = {kind: score(pixels) for kind, pixels in synthetic_frames(spec).items()}
        return cls({kind: each for kind, each in (frames | photos).items() if len(each)})

    @classmethod
    def from_array(cls, stored: NDArray[np.void]) -> Self:
        kinds = dict.fromkeys(stored["kind"].tolist())
        return cls({kind.decode(): stored["score"][stored["kind"] == kind] for kind in kinds})

    def to_array(self) -> NDArray[np.void]:
        rows = [(kind, score) for kind, scores in self.scores.items() for score in scores]
        return np.array(rows, [("kind", "S16"), ("score", "<f4")])

    def accepted(self, threshold: float) -> dict[str, float]:
        return {
            kind: float(np.mean(scores.astype(np.float64) < threshold))
            for kind, scores in self.scores.items()
        }

    def accepted_by(self, calibration: Calibration) -> dict[str, float]:
        """Lessons cannot score left-out classes, so under them that share is an upper bound."""
        scores = dict(self.scores)
        if taught := calibration.taught:
            scores |= {kind: taught.combined(pairs) for kind, pairs in taught.outliers.items()}
        return type(self)(scores).accepted(calibration.threshold)


def describe_accepted(accepted: Mapping[str, float]) -> str:
    return ", ".join(f"{share:.0%} of {DESCRIPTIONS.get(k, k)}" for k, share in accepted.items())


def check_first(accepted: Mapping[str, float], cause: str, suspects: Sequence[str]) -> None:
    """Stop a new guard that accepts blank frames."""
    if accepted[BLANK] > MOST_BLANK_ACCEPTED:
        stop_change(
            f"The guard would accept {accepted[BLANK]:.0%} of blank frames", cause, suspects
        )


def check_change(
    before: Mapping[str, float],
    after: Mapping[str, float],
    cause: str,
    suspects: Sequence[str],
    *,
    may_be_luck: bool = False,
) -> None:
    """Stop a change that lets in far more. Both shares must be at the same reject rate."""
    rises = []
    for kind, share in before.items():
        # No luck lets in all of them.
        excused = may_be_luck and kind in PHOTO_KINDS and after[kind] < NEARLY_ALL
        if after[kind] - share > (RISE_BEYOND_LUCK if excused else LARGE_RISE):
            rises.append(f"{after[kind]:.0%} of {DESCRIPTIONS.get(kind, kind)} (now {share:.0%})")
    if rises:
        stop_change(f"The guard would accept {' and '.join(rises)}", cause, suspects)


def check_recalibration(
    old: Calibration, new: Calibration, outliers: ReferenceOutliers, suspects: Sequence[str]
) -> None:
    """Stop a γ from new photos that lets in far more than the old photos do at the same rate."""
    rate = new.reject_rate
    # By rank, and not by `at_rate`: the old photos may be too few for the new rate.
    at_same_rate = old.scores[min(len(old.scores) - 1, int(len(old.scores) * (1 - rate)))]
    standing = max(float(at_same_rate), old.threshold if old.reject_rate == rate else -np.inf)
    if new.confidence is not None:  # What `confidence` costs was asked for.
        new = Calibration.at_rate(new.scores, rate)
    shift, rejected = _upward_shift(old, new), float(np.mean(new.scores >= standing))
    cause = "some of the photos are of other things, or all are unlike the training photos"
    if shift:
        cause = f"{rejected:.0%} of the photos are rejected today, so {cause}"
    before, after = outliers.accepted(standing), outliers.accepted(new.threshold)
    check_change(before, after, cause, suspects, may_be_luck=not shift)
    # Synthetic frames lie too far out to show lookalikes getting in, and a lax γ may have let in
    # most of the left-out classes already.
    if shift > LARGE_SHIFT and rejected > 2 * rate and after.get(LEFT_OUT, 1) >= MOST:
        effect = f"The threshold would rise from {standing:.3g} to {new.threshold:.3g}"
        stop_change(effect, cause, suspects)


def _upward_shift(old: Calibration, new: Calibration) -> float:
    """The chance that a new photo scores above an old one; 0 if its lead may be luck."""
    from oodguard.scipy_functions import ndtr

    ranks = sum(old.scores.searchsorted(new.scores, side) for side in ("left", "right"))
    area = float(np.mean(ranks)) / (2 * len(old.scores))
    one, other = (each.groups or len(each.scores) for each in (old, new))
    spread = math.sqrt((one + other + 1) / (12 * one * other))  # Mann and Whitney's test
    return area if ndtr((0.5 - area) / spread) < BY_CHANCE else 0.0


def stop_change(effect: str, cause: str, suspects: Sequence[str]) -> None:
    look = f" Look at: {listing(suspects, 10)}." if suspects else ""
    raise LetsInTooMuchError(
        f"Nothing was changed. {effect}. The likely cause: {cause}.{look} "
        "To go on regardless, pass --force (`force` over HTTP or in Python)."
    )
