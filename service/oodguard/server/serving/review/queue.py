"""Choosing the accepted images that are worth a look."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oodguard.bundle import Bundle
from oodguard.calibration.neighbours import Points, unit
from oodguard.guard import Decision, Verdict
from oodguard.images import pixel_digest
from oodguard.runtime.batcher import Scored
from oodguard.server.protocol.review_schemas import Reason
from oodguard.server.serving.review.clusters import LEAST_EVIDENCE, RecentTraffic, training_bank
from oodguard.server.serving.review.store import KeptImage

# Near γ is what a reject rate this much higher would reject.
NEAR_SHARE = 0.05


class Arrival(NamedTuple):
    bundle: Bundle
    name: str
    scored: Scored
    verdict: Decision | Verdict
    reject_rate: float

    @property
    def direction(self) -> Points:
        embedding = self.scored.embedding.reshape(1, -1).astype(np.float64)
        direction: Points = unit(np.nan_to_num(embedding, posinf=0, neginf=0))[0]
        return direction


class Candidate(NamedTuple):
    arrival: Arrival
    digest: str
    reason: Reason
    priority: float


class QueueRanker:
    """For one model, on one replica."""

    def __init__(self, first: Arrival) -> None:
        width = first.scored.embedding.size
        self._recent = RecentTraffic(training_bank(first.bundle, width), width)

    def candidates(self, arrivals: Sequence[Arrival]) -> list[Candidate]:
        """An image may be a candidate for both reasons."""
        digests = [pixel_digest(each.scored.pixels) for each in arrivals]
        points = np.stack([each.direction for each in arrivals])
        evidences = self._recent.add(digests, points, [each.verdict.p_value for each in arrivals])
        found = []
        for arrival, digest, evidence in zip(arrivals, digests, evidences, strict=True):
            verdict, photo = arrival.verdict, f"{digest:016x}"
            if verdict.rejected or digest in arrival.bundle.fitted:
                continue
            if evidence is not None and evidence >= LEAST_EVIDENCE:
                found.append(Candidate(arrival, photo, "cluster", evidence))
            if verdict.p_value <= arrival.reject_rate + NEAR_SHARE:
                found.append(Candidate(arrival, photo, "near_threshold", verdict.ood_score))
        return found


def admitted(
    candidates: Sequence[Candidate], kept: Sequence[KeptImage], room: dict[Reason, int]
) -> list[Candidate]:
    """Those that outrank the unlabelled images in the queue, so that no other is encoded."""
    taken = {image.pixel_digest for image in kept if image.reason or image.labelled}
    chosen = []
    for reason, size in room.items():
        fresh = (each for each in candidates if each.digest not in taken)
        newcomers = {each.digest: each for each in fresh if each.reason == reason}
        waiting = {
            image.pixel_digest: image.priority or 0
            for image in kept
            if image.reason == reason and not image.labelled
        }
        priorities = waiting | {digest: each.priority for digest, each in newcomers.items()}
        best = sorted(priorities, key=priorities.__getitem__, reverse=True)[:size]
        chosen += [newcomers[digest] for digest in best if digest in newcomers]
        taken.update(best)
    return chosen
