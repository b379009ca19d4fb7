"""Alarms for a stream that no longer looks like the calibration images.

Each watched event, such as "scores above the calibration median" or "predicted as a shirt", gets
an upper confidence bound u on its true rate from the n calibration images. A CUSUM then adds up
the log-likelihood ratio of a higher rate q against u. While the true rate is at most u, the
ratio's product from any start is a supermartingale, so by Ville's inequality it ever reaches e^h
with probability at most e^-h. Over T starts and K sums, then,

    P(any false alarm within T images) <= P(some bound is wrong) + T K e^-h.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oodguard.calibration import highest_rate

HIGH_TAILS = (0.005, 0.02, 0.05, 0.15, 0.3, 0.5)
LOW_TAILS = (0.05, 0.25, 0.5)
# How far each q lies above u, in arcsin √rate, where a step is equally hard to see at any rate.
STEPS = (0.05, 0.12, 0.3)
# Evidence is capped, so that an alarm ends soon after its cause, and must fall well below the
# alarm level of 1, so that it does not flicker.
MOST_EVIDENCE, ALL_CLEAR = 1.25, 0.75
BLOCK = 256

Events = Callable[[NDArray[Any]], NDArray[np.bool_]]


@dataclass(frozen=True)
class FalseAlarmBudget:
    """One alarm rings falsely within `images` independent images with at most this `chance`."""

    chance: float = 0.005
    images: int = 1_000_000


DEFAULT_BUDGET = FalseAlarmBudget()


class Alarm:
    """`events` maps T values to [T, E] flags; `counts` of the n calibration images bore each."""

    def __init__(
        self, events: Events, counts: NDArray[Any], n: int, budget: FalseAlarmBudget
    ) -> None:
        doubt = budget.chance / 2
        bounds = np.repeat(highest_rate(counts, n, doubt / len(counts)), len(STEPS))
        angles = np.arcsin(np.sqrt(bounds)) + np.tile(STEPS, len(counts))
        possible = angles < math.pi / 2
        bounds, rates = bounds[possible], np.sin(angles[possible]) ** 2
        level = math.log(budget.images * max(len(rates), 1) / doubt)
        self._events, self._watched = events, np.flatnonzero(possible) // len(STEPS)
        self._on_hit = np.log(rates / bounds) / level
        self._on_miss = np.log((1 - rates) / (1 - bounds)) / level
        self._sums = np.zeros(len(rates))
        self.ringing = False

    @property
    def evidence(self) -> float:
        """The largest sum, scaled so that the alarm rings at 1."""
        return float(self._sums.max(initial=0))

    def observe(self, values: NDArray[Any]) -> None:
        for start in range(0, len(values), BLOCK):
            hits = self._events(values[start : start + BLOCK])[:, self._watched]
            totals = self._sums + np.where(hits, self._on_hit, self._on_miss).cumsum(axis=0)
            # The recursion sum = max(0, sum + step), for a whole block at once.
            self._sums = np.minimum(totals[-1] - totals.min(axis=0, initial=0), MOST_EVIDENCE)
            self.ringing = self.evidence >= (ALL_CLEAR if self.ringing else 1)


def score_alarm(ordered: NDArray[np.float64], budget: FalseAlarmBudget = DEFAULT_BUDGET) -> Alarm:
    """Watch for too many scores in either tail, that is, for p-values that are not uniform."""
    n = len(ordered)
    above, below = ((n * np.array(tails)).astype(int) for tails in (HIGH_TAILS, LOW_TAILS))
    highs, lows = ordered[n - 1 - above], ordered[below]

    def events(scores: NDArray[Any]) -> NDArray[np.bool_]:
        # Strict comparisons: ties then only make an event rarer than its bound.
        return np.hstack([scores[:, None] > highs, scores[:, None] < lows])

    return Alarm(events, np.concatenate([above, below]), n, budget)


def class_mix_alarm(
    class_counts: Sequence[int], budget: FalseAlarmBudget = DEFAULT_BUDGET
) -> Alarm:
    """Watch for any class being predicted too often, or too seldom."""
    counts, n = np.array(class_counts), sum(class_counts)

    def events(predicted: NDArray[Any]) -> NDArray[np.bool_]:
        is_class = predicted[:, None] == np.arange(len(counts))
        return np.hstack([is_class, ~is_class])

    return Alarm(events, np.concatenate([counts, n - counts]), n, budget)
