"""Picks images from the traffic. A request only appends; `write` stores them later."""

import random
import time
from collections import Counter, deque
from typing import Any, NamedTuple

import numpy as np

from oodguard.bundle import Bundle
from oodguard.images import InputSpec, pixel_digest, png_of
from oodguard.runtime.batcher import Scored
from oodguard.server.serving.review.store import EMBEDDING_TYPE, ReviewStore
from oodguard.server.settings import Settings
from oodguard.text import printable

# For each write, so that a flood of rejects costs little.
MOST_REJECTS, MOST_SAMPLED = 32, 64
LONGEST_NAME = 200
SECONDS_A_DAY = 86_400


class _Picked(NamedTuple):
    bundle_digest: str
    spec: InputSpec
    name: str
    scored: Scored
    rejected: bool


class Collector:
    def __init__(self, store: ReviewStore, settings: Settings) -> None:
        self._store, self._rate = store, settings.review_sample_rate
        self._lifetime = settings.review_days * SECONDS_A_DAY
        # Two queues, since nothing about an image may decide whether it stays in the sample.
        self._sampled: deque[_Picked] = deque()
        self._rejects: deque[_Picked] = deque()
        # By model. Two counters, since each is written by one thread.
        self._overflowed: Counter[str] = Counter()
        self._displaced: Counter[str] = Counter()

    def offer(self, bundle: Bundle, name: str, scored: Scored, rejected: bool) -> None:
        drawn = random.random() < self._rate
        if not (drawn or rejected):
            return
        queue = self._sampled if drawn else self._rejects
        if len(queue) < (MOST_SAMPLED if drawn else MOST_REJECTS):
            queue.append(_Picked(bundle.digest, bundle.manifest.input, name, scored, rejected))
        elif rejected:
            self._overflowed[bundle.digest] += 1

    def skipped(self, digest: str) -> int:
        """Count a model's rejects that came too fast to keep, or that the pool had no room for."""
        return self._overflowed[digest] + self._displaced[digest]

    def write(self) -> None:
        drawn, rejects = _drain(self._sampled), _drain(self._rejects)
        for digest in {each.bundle_digest for each in drawn + rejects}:
            kept = self._store.images(digest)
            in_sample = {image.pixel_digest for image in kept if image.sampled}
            known = {image.pixel_digest for image in kept if image.rejected}
            room = self._store.size - sum(image.sampled for image in kept)
            rows = []
            for index, picked in enumerate(drawn + rejects):
                if picked.bundle_digest != digest:
                    continue
                pixels = f"{pixel_digest(picked.scored.pixels):016x}"
                sampled = index < len(drawn) and room > 0 and pixels not in in_sample
                if sampled:
                    room -= 1
                    in_sample.add(pixels)
                if sampled or (picked.rejected and pixels not in known):
                    known.add(pixels)
                    rows.append({**self._row(picked), "pixel_digest": pixels, "sampled": sampled})
            if rows:
                self._displaced[digest] += self._store.add(digest, rows)

    def _row(self, picked: _Picked) -> dict[str, Any]:
        # The pixels that the model saw: small, of the same score, and free of the photo's metadata.
        scored, now = picked.scored, time.time()
        embedding = np.nan_to_num(scored.embedding.ravel().astype(np.float64), posinf=0, neginf=0)
        direction = embedding / (np.linalg.norm(embedding) or 1)
        return {
            "bundle_digest": picked.bundle_digest,
            "seen_at": now,
            "expires_at": now + self._lifetime,
            "name": printable(picked.name[:LONGEST_NAME]),
            "score": scored.score,
            "predicted": scored.predicted,
            "rejected": picked.rejected,
            "embedding": direction.astype(EMBEDDING_TYPE).tobytes(),
            "png": png_of(scored.pixels, picked.spec),
        }


def _drain(queue: deque[_Picked]) -> list[_Picked]:
    return [queue.popleft() for _ in range(len(queue))]
