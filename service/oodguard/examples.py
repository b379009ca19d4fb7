"""Saying why: the training photos that a guard finds most like a given image."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, Field

from oodguard.calibration.neighbours import Points, unit
from oodguard.class_folders import class_name
from oodguard.errors import ImageError, ScoreError, UsageError
from oodguard.guard import Guard
from oodguard.images import InputSpec, decode, pixel_digest
from oodguard.runtime.batcher import Scored
from oodguard.runtime.engine import Floats
from oodguard.sources import ListedPhoto, list_photos
from oodguard.text import printable
from oodguard.thumbnails import thumbnail_uri

MOST_EXAMPLES = 20_000

# Scores these photos in order. It lets a caller show progress, or go slowly.
Scorer = Callable[[Sequence[Path]], Iterable[Future[Scored]]]


class Neighbour(BaseModel):
    name: str = Field(description="Its path within the folder of examples.")
    label: str | None = Field(description="Its class, by its folder or table.")
    similarity: float = Field(description="The cosine of the two embeddings; 1 is the same image.")
    thumbnail: str = Field(description="A JPEG, as a data URI.")


@dataclass(frozen=True, eq=False)
class Examples:
    """The embeddings of a folder's photos, under one guard. No pixels are kept.

    They are the photos that the guard was `fitted` on, so that held-out ones in the same folder do
    not pass for training photos. If the folder has none of those, they are all of its photos.
    """

    photos: list[ListedPhoto]
    digests: list[int]
    points: Points
    fitted: bool
    spec: InputSpec
    classes: list[str]

    @classmethod
    def index(cls, guard: Guard, folder: Path, score: Scorer | None = None) -> Self:
        photos = list_photos(folder).photos
        if len(photos) > MOST_EXAMPLES:
            photos = random.Random(0).sample(photos, MOST_EXAMPLES)
        futures = (score or guard.batcher.stream)([photo.path for photo in photos])
        found: dict[int, tuple[ListedPhoto, Floats]] = {}
        for photo, future in zip(photos, futures, strict=True):
            try:
                scored = future.result()
            except ImageError, ScoreError:  # The model was not fitted on it either.
                continue
            found.setdefault(pixel_digest(scored.pixels), (photo, scored.embedding.flatten()))
        if not found:
            raise UsageError(f"There are no readable images in {printable(folder)}.")
        fitted = [digest for digest in found if digest in guard.bundle.fitted]
        digests, manifest = fitted or list(found), guard.manifest
        points = unit(np.stack([found[digest][1] for digest in digests]))
        kept = [found[digest][0] for digest in digests]
        return cls(kept, digests, points, bool(fitted), manifest.input, manifest.classes)

    def nearest(self, embedding: Floats, count: int) -> list[Neighbour]:
        """The most similar first. A file that has changed since it was indexed is left out."""
        similarity = self.points @ unit(embedding.reshape(1, -1))[0]
        return list(self._described(np.argsort(-similarity)[:count].tolist(), similarity))

    def _described(self, rows: list[int], similarity: Points) -> Iterator[Neighbour]:
        for row in rows:
            photo = self.photos[row]
            try:
                pixels = decode(photo.path, self.spec)
            except ImageError:
                continue
            if pixel_digest(pixels) == self.digests[row]:
                names = [photo.label, *map(class_name, reversed(photo.folders))]
                yield Neighbour(
                    name=printable(photo.name),
                    label=next((each for each in names if each in self.classes), None),
                    similarity=float(similarity[row]),
                    thumbnail=thumbnail_uri(pixels),
                )
