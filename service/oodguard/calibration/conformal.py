"""Scores to γ, p-values and intervals, by split conformal prediction. Pure functions."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oodguard.calibration.error_bound import ErrorBound
from oodguard.calibration.packed import Packed
from oodguard.calibration.taught import Lesson, Taught
from oodguard.errors import CalibrationError

INTERVAL_LEVEL = 0.95


def images_needed(reject_rate: float, confidence: float | None = None) -> int:
    """Return the fewest calibration images for which a finite γ keeps the promise."""
    rate = _exact("reject rate", reject_rate)
    if confidence is None:
        return math.ceil(1 / rate) - 1
    doubt = 1 - _exact("confidence", confidence)
    return max(1, math.ceil(Fraction(math.log(doubt)) / Fraction(math.log1p(-reject_rate))))


def threshold_rank(
    count: int, reject_rate: float, confidence: float | None = None, unit: str = "images"
) -> int:
    """Return k, such that rejecting above the k-th smallest of `count` scores keeps the rate."""
    needed = images_needed(reject_rate, confidence)
    if count < needed:
        promise = "" if confidence is None else f" with confidence {confidence:g}"
        raise CalibrationError(
            f"A reject rate of {reject_rate:g}{promise} needs at least {needed} calibration "
            f"{unit}, and there are {count}."
        )
    rank = math.ceil((count + 1) * (1 - _exact("reject rate", reject_rate)))
    if confidence is None:
        return rank
    from oodguard.scipy_functions import bdtr

    allowed = int(np.count_nonzero(bdtr(np.arange(count), count, reject_rate) <= 1 - confidence))
    # A low confidence may not loosen the plain rule.
    return max(rank, count + 1 - max(allowed, 1))


@dataclass(frozen=True, eq=False)
class Calibration:
    """A threshold γ, with the sorted in-distribution scores that give it its meaning.

    `groups` is set where the scores are not independent, but come from that many groups of related
    photos. The rate is then approximate. With lessons, `taught` is part of every score here.
    `embeddings` are the photos' HeldOutEmbeddings, unless the photos are the bundle's own.
    """

    threshold: float
    reject_rate: float
    scores: NDArray[np.float64]
    confidence: float | None = None
    by_hand: bool = False
    groups: int | None = None
    errors: ErrorBound = field(default_factory=ErrorBound)
    taught: Taught | None = None
    embeddings: Packed | None = None

    @classmethod
    def at_rate(
        cls,
        scores: ArrayLike,
        reject_rate: float,
        confidence: float | None = None,
        groups: int | None = None,
    ) -> Self:
        """Choose the γ that rejects at most `reject_rate` of fresh in-distribution images."""
        ordered = _sorted(scores)
        rank = _rank(len(ordered), reject_rate, confidence, groups)
        threshold = math.nextafter(ordered[rank - 1], math.inf)
        return cls(threshold, reject_rate, ordered, confidence, groups=groups)

    @classmethod
    def at_threshold(cls, scores: ArrayLike, threshold: float, groups: int | None = None) -> Self:
        """Take γ as given, and work out the reject rate that it implies."""
        if not math.isfinite(threshold):
            raise CalibrationError("The threshold must be a finite number.")
        ordered = _sorted(scores)
        return cls(threshold, _p_value(ordered, threshold), ordered, by_hand=True, groups=groups)

    @property
    def lessons(self) -> tuple[Lesson, ...]:
        return self.taught.lessons if self.taught else ()

    @property
    def untaught_scores(self) -> NDArray[np.float64]:
        return self.taught.photos[0] if self.taught else self.scores

    def with_rate(self, reject_rate: float, confidence: float | None = None) -> Self:
        """The same photos, lessons and bound on errors, under another promise."""
        return self._recalibrated(reject_rate, confidence, self.taught)

    def with_threshold(self, threshold: float) -> Self:
        by_hand = self.at_threshold(self.scores, threshold, self.groups)
        by_hand = replace(by_hand, taught=self.taught, embeddings=self.embeddings)
        return by_hand.with_errors(self.errors, strict=False)

    def with_taught(self, taught: Taught | None) -> Self:
        """Other lessons under the same promise. For a γ set by hand, that is its implied rate."""
        rate = self.reject_rate
        if self.by_hand:  # Its rate is a whole number of ranks, which rounding must not lower.
            rate = min(rate + 1e-12, 1 - 1e-12)
        return self._recalibrated(rate, self.confidence, taught)

    def untaught(self) -> Self:
        return self.with_taught(None) if self.taught else self

    def _recalibrated(self, rate: float, confidence: float | None, taught: Taught | None) -> Self:
        scores, answers = self.untaught_scores, self.errors.answers.copy()
        if taught:
            rank = _rank(len(scores), rate, confidence, self.groups)
            taught = taught.sharing(len(scores) + 1 - rank)
            scores, answers["score"] = map(taught.combined, (taught.photos, taught.answers))
        elif self.taught:
            answers["score"] = self.taught.answers[0]
        new = self.at_rate(scores, rate, confidence, self.groups)
        new = replace(new, taught=taught, embeddings=self.embeddings)
        return new.with_errors(replace(self.errors, answers=answers), strict=False)

    def with_errors(self, errors: ErrorBound, *, strict: bool = True) -> Self:
        """Calibrate the least confidence for this γ, which decides the answers that count."""
        return replace(self, errors=errors.at(self.threshold, self.confidence, strict=strict))

    def p_value(self, score: float) -> float:
        """Return the share of in-distribution images that score at least this high."""
        return _p_value(self.scores, score)

    def interval(self, level: float = INTERVAL_LEVEL) -> tuple[float, float]:
        """Bound the true reject rate of this one γ, which varies with the calibration set."""
        from oodguard.scipy_functions import betaincinv

        count, tail = self.groups or len(self.scores), (1 - level) / 2
        above = _count_from(self.scores, self.threshold) * count / len(self.scores)
        # Just above the k-th score the rate is Beta(above + 1, n - above). A γ set by hand may
        # lie as high as the next score, so its lower end is that score's.
        lower_rank = above if self.by_hand else above + count / len(self.scores)
        low = betaincinv(lower_rank, count + 1 - lower_rank, tail) if lower_rank else 0.0
        return float(low), float(highest_rate(above, count, tail))


def highest_rate(hits: ArrayLike, count: int, doubt: float) -> NDArray[np.float64]:
    """Bound from above a rate seen `hits` times in `count`, wrongly with probability `doubt`."""
    from oodguard.scipy_functions import betaincinv

    seen = np.asarray(hits)
    bound = betaincinv(seen + 1, np.maximum(count - seen, 1), 1 - doubt)
    return np.where(seen < count, bound, 1.0)


def _rank(count: int, reject_rate: float, confidence: float | None, groups: int | None) -> int:
    rank = threshold_rank(count, reject_rate, confidence)
    if groups and confidence is not None:
        among_groups = threshold_rank(groups, reject_rate, confidence, "groups of photos")
        rank = max(rank, math.ceil(among_groups * count / groups))
    return rank


def _exact(name: str, share: float) -> Fraction:
    if not 0 < share < 1:
        raise CalibrationError(f"The {name} must lie between 0 and 1 (0.05 is 5%), not {share}.")
    # The decimal that the user wrote: float arithmetic is off by one at 0.18 with 149 scores.
    return Fraction(str(share))


def _sorted(scores: ArrayLike) -> NDArray[np.float64]:
    ordered = np.sort(np.asarray(scores, dtype=np.float64).ravel())
    if not np.isfinite(ordered).all():
        raise CalibrationError("A calibration score is not finite.")
    ordered.flags.writeable = False
    return ordered


def _count_from(ordered: NDArray[np.float64], score: float) -> int:
    return len(ordered) - int(ordered.searchsorted(score, side="left"))


def _p_value(ordered: NDArray[np.float64], score: float) -> float:
    return (1 + _count_from(ordered, score)) / (len(ordered) + 1)
