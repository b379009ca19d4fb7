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
from oodguard.folders import find_images
from oodguard.guard import Guard
from oodguard.images import InputSpec, decode, pixel_digest
from oodguard.runtime.batcher import Scored
from oodguard.runtime.engine import Floats
from oodguard.text import printable
from oodguard.thumbnails import thumbnail_uri

MOST_EXAMPLES = 20_000

# Scores these photos in order. It lets a caller show progress, or go slowly.
Scorer = Callable[[Sequence[Path]], Iterable[Future[Scored]]]


class Neighbour(BaseModel):
    name: str = Field(description="Its path within the folder of examples.")
    label: str | None = Field(description="The class whose folder it is in.")
    similarity: float = Field(description="The cosine of the two embeddings; 1 is the same image.")
    thumbnail: str = Field(description="A JPEG, as a data URI.")


@dataclass(frozen=True, eq=False)
class Examples:
    """The embeddings of a folder's photos, under one guard. No pixels are kept.

    They are the photos that the guard was `fitted` on, so that held-out ones in the same folder do
    not pass for training photos. If the folder has none of those, they are all of its photos.
    """

    folder: Path
    paths: list[Path]
    digests: list[int]
    points: Points
    fitted: bool
    spec: InputSpec
    classes: list[str]

    @classmethod
    def index(cls, guard: Guard, folder: Path, score: Scorer | None = None) -> Self:
        paths = find_images(folder)
        if len(paths) > MOST_EXAMPLES:
            paths = sorted(random.Random(0).sample(paths, MOST_EXAMPLES))
        found: dict[int, tuple[Path, Floats]] = {}
        for path, future in zip(paths, (score or guard.batcher.stream)(paths), strict=True):
            try:
                scored = future.result()
            except (ImageError, ScoreError):  # The model was not fitted on it either.
                continue
            found.setdefault(pixel_digest(scored.pixels), (path, scored.embedding.flatten()))
        if not found:
            raise UsageError(f"There are no readable images in {printable(folder)}.")
        fitted = [digest for digest in found if digest in guard.bundle.fitted]
        digests, manifest = fitted or list(found), guard.manifest
        points = unit(np.stack([found[digest][1] for digest in digests]))
        kept = [found[digest][0] for digest in digests]
        return cls(folder, kept, digests, points, bool(fitted), manifest.input, manifest.classes)

    def nearest(self, embedding: Floats, count: int) -> list[Neighbour]:
        """The most similar first. A file that has changed since it was indexed is left out."""
        similarity = self.points @ unit(embedding.reshape(1, -1))[0]
        return list(self._described(np.argsort(-similarity)[:count].tolist(), similarity))

    def _described(self, rows: list[int], similarity: Points) -> Iterator[Neighbour]:
        for row in rows:
            try:
                pixels = decode(self.paths[row], self.spec)
            except ImageError:
                continue
            if pixel_digest(pixels) == self.digests[row]:
                name = self.paths[row].relative_to(self.folder)
                folders = map(class_name, reversed(name.parent.parts))
                yield Neighbour(
                    name=printable(name.as_posix()),
                    label=next((each for each in folders if each in self.classes), None),
                    similarity=float(similarity[row]),
                    thumbnail=thumbnail_uri(pixels),
                )
