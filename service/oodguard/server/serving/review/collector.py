"""Picks images from the traffic. A request only appends; `write` stores them later."""

import random
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Any

from oodguard.images import pixel_digest, png_of
from oodguard.server.serving.review.queue import Arrival, Candidate, QueueRanker, admitted
from oodguard.server.serving.review.store import EMBEDDING_TYPE, KeptImage, ReviewStore
from oodguard.server.settings import Settings
from oodguard.text import printable

# For each write, so that a flood costs little.
MOST_REJECTS, MOST_SAMPLED, MOST_RANKED = 32, 64, 128
LONGEST_NAME = 200
SECONDS_A_DAY = 86_400

Row = dict[str, Any]


class Collector:
    def __init__(self, store: ReviewStore, settings: Settings) -> None:
        self._store, self._rate = store, settings.review_sample_rate
        self._lifetime = settings.review_days * SECONDS_A_DAY
        # Kept apart, since nothing about an image may decide whether it stays in the sample.
        self._sampled: deque[Arrival] = deque()
        self._rejects: deque[Arrival] = deque()
        self._to_rank: deque[Arrival] = deque()
        self._most_ranked = MOST_RANKED if settings.review_queue_size else 0
        self._rankers: dict[str, QueueRanker] = {}
        # By model. Two counters, since each is written by one thread.
        self._overflowed: Counter[str] = Counter()
        self._displaced: Counter[str] = Counter()

    def offer(self, arrival: Arrival) -> None:
        if len(self._to_rank) < self._most_ranked:
            self._to_rank.append(arrival)
        drawn, rejected = random.random() < self._rate, arrival.verdict.rejected
        if not (drawn or rejected):
            return
        waiting = self._sampled if drawn else self._rejects
        if len(waiting) < (MOST_SAMPLED if drawn else MOST_REJECTS):
            waiting.append(arrival)
        elif rejected:
            self._overflowed[arrival.bundle.digest] += 1

    def skipped(self, digest: str) -> int:
        """Count a model's rejects that came too fast to keep, or that the pool had no room for."""
        return self._overflowed[digest] + self._displaced[digest]

    def write(self) -> None:
        drawn, rejects, to_rank = map(_drain, (self._sampled, self._rejects, self._to_rank))
        for digest in {*drawn, *rejects, *to_rank}:
            candidates = self._rank(digest, to_rank[digest])
            if not (drawn[digest] or rejects[digest] or candidates):
                continue
            kept = self._store.images(digest)
            rows = list(self._sample_and_rejects(drawn[digest], rejects[digest], kept))
            rows += [
                self._row(each.arrival, each.digest, reason=each.reason, priority=each.priority)
                for each in admitted(candidates, kept, self._store.queue_room)
            ]
            if rows:
                self._displaced[digest] += self._store.add(digest, rows)

    def _rank(self, digest: str, arrivals: list[Arrival]) -> list[Candidate]:
        if not arrivals:
            return []
        if digest not in self._rankers:  # The previous model's may still be needed, mid-swap.
            self._rankers = dict([*self._rankers.items()][-1:]) | {digest: QueueRanker(arrivals[0])}
        return self._rankers[digest].candidates(arrivals)

    def _sample_and_rejects(
        self, drawn: list[Arrival], rejects: list[Arrival], kept: list[KeptImage]
    ) -> Iterator[Row]:
        in_sample = {image.pixel_digest for image in kept if image.sampled}
        known = {image.pixel_digest for image in kept if image.rejected}
        room = self._store.size - sum(image.sampled for image in kept)
        for index, arrival in enumerate(drawn + rejects):
            pixels = f"{pixel_digest(arrival.scored.pixels):016x}"
            sampled = index < len(drawn) and room > 0 and pixels not in in_sample
            if sampled:
                room -= 1
                in_sample.add(pixels)
            if sampled or (arrival.verdict.rejected and pixels not in known):
                known.add(pixels)
                yield self._row(arrival, pixels, sampled=sampled)

    def _row(self, arrival: Arrival, pixels: str, **more: object) -> Row:
        # The pixels that the model saw: small, of the same score, and free of the photo's metadata.
        scored, now = arrival.scored, time.time()
        return {
            "bundle_digest": arrival.bundle.digest,
            "pixel_digest": pixels,
            "seen_at": now,
            "expires_at": now + self._lifetime,
            "name": printable(arrival.name[:LONGEST_NAME]),
            "score": arrival.verdict.ood_score,
            "predicted": scored.predicted,
            "rejected": arrival.verdict.rejected,
            "embedding": arrival.direction.astype(EMBEDDING_TYPE).tobytes(),
            "png": png_of(scored.pixels, arrival.bundle.manifest.input),
            "sampled": False,
            "reason": None,
            "priority": None,
            **more,
        }


def _drain(waiting: deque[Arrival]) -> defaultdict[str, list[Arrival]]:
    by_model = defaultdict(list)
    for arrival in [waiting.popleft() for _ in range(len(waiting))]:
        by_model[arrival.bundle.digest].append(arrival)
    return by_model
