"""What one model has lately seen on this replica, and the drift alarms that watch it."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from oodguard.calibration import Calibration
from oodguard.drift import Alarm, class_mix_alarm, score_alarm
from oodguard.server.state.revisions import Revision

RECENT_IMAGES = 1000
MOST_UNWATCHED = 100_000
SIGNALS = ("scores", "class_mix")

Seen = tuple[float, int]
SEEN_FIELDS = np.dtype([("score", np.float64), ("predicted", np.intp)])


class Traffic:
    """A request only appends; `watch` does the arithmetic later, on another thread."""

    def __init__(self) -> None:
        self._recent: deque[Seen] = deque(maxlen=RECENT_IMAGES)
        self._unwatched: deque[Seen] = deque(maxlen=MOST_UNWATCHED)
        self._scoring: tuple[str, float] | None = None
        self._reference: Revision | None = None
        self.alarms: dict[str, Alarm] = {}

    def add(self, score: float, predicted: int, calibration: Calibration) -> None:
        self._follow(calibration)
        seen = (score, predicted)
        self._recent.append(seen)
        self._unwatched.append(seen)

    def recent(self) -> NDArray[np.void]:
        return np.array(list(self._recent.copy()), SEEN_FIELDS)

    def ood_rate(self, threshold: float) -> float:
        """The share of recent images that `threshold` rejects, whichever was live at the time."""
        rejected = self.recent()["score"] >= threshold
        return float(rejected.sum() / max(len(rejected), 1))

    def watch(self, revision: Revision) -> None:
        """Feed the alarms. They start afresh on new calibration images, but not on a new γ."""
        self._follow(revision.calibration)
        unwatched = self._unwatched
        if self._reference and not _same_images(self._reference, revision):
            self.alarms = {}
        self._reference = revision
        if not unwatched:
            return
        if not self.alarms:
            alarms = {"scores": score_alarm(revision.calibration.scores)}
            if revision.class_counts:
                alarms["class_mix"] = class_mix_alarm(revision.class_counts)
            self.alarms = alarms
        taken = [unwatched.popleft() for _ in range(len(unwatched))]
        seen = np.array(taken, SEEN_FIELDS)
        for signal, alarm in self.alarms.items():
            alarm.observe(seen["score" if signal == "scores" else "predicted"])

    def _follow(self, calibration: Calibration) -> None:
        """Forget scores that were given under other lessons, which the live γ does not fit."""
        taught = calibration.taught
        scoring = (taught.packed_score.key, taught.offset) if taught else None
        if scoring != self._scoring:
            self._scoring, self._recent = scoring, deque(maxlen=RECENT_IMAGES)
            self._unwatched = deque(maxlen=MOST_UNWATCHED)


def _same_images(one: Revision, other: Revision) -> bool:
    return one is other or (
        one.class_counts == other.class_counts
        and np.array_equal(one.calibration.scores, other.calibration.scores)
    )
