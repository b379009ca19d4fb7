"""The one reader of photos: each is decoded once, and what later steps need of it is kept."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ExifTags, Image

from oodguard.calibration.held_out import UNLABELLED
from oodguard.calibration.neighbours import Indices
from oodguard.errors import ImageError
from oodguard.images import InputSpec, Pixels, decode, pixel_digest
from oodguard.sources import shown_path
from oodguard_training.data.copies import group_copies, sketch
from oodguard_training.data.loading import parallel_map
from oodguard_training.data.sources import Entry
from oodguard_training.progress import say, track

KEPT_PIXEL_BYTES = 600_000_000
BATCH = 16

Kind = Literal["unusable", "copy", "label conflict", "junk", "wrong label", "shares a group"]


@dataclass(frozen=True, eq=False)
class Photo:
    entry: Entry
    digest: int
    sketch: Pixels = field(repr=False)
    contrast: float
    taken_at: float
    """In seconds, from EXIF; NaN if unknown."""
    pixels: Pixels | None = field(repr=False)
    """Kept from when it was checked, if there was room."""
    group: int
    """Shared with the photos that it belongs with. At first, its digest."""
    label: int = UNLABELLED
    copies: tuple[int, ...] = ()

    @property
    def path(self) -> Path:
        return self.entry.path

    def read(self, spec: InputSpec) -> Pixels:
        try:
            return decode(self.path, spec) if self.pixels is None else self.pixels
        except ImageError as error:
            raise ImageError(f"{shown_path(self.path)}: {error}") from error


@dataclass(frozen=True)
class Finding:
    """A file that was set aside, and why."""

    entry: Entry
    kind: Kind
    reason: str

    @property
    def path(self) -> Path:
        return self.entry.path


def read_photo(entry: Entry, spec: InputSpec) -> Photo:
    pixels = decode(entry.path, spec)
    step = max(1, min(pixels.shape[:2]) // 32)
    digest, contrast = pixel_digest(pixels), float(pixels[::step, ::step, 1].std())
    return Photo(entry, digest, sketch(pixels), contrast, _taken_at(entry.path), pixels, digest)


def read_photos(
    entries: Sequence[Entry], spec: InputSpec, description: str = "Checking photos"
) -> tuple[list[Photo], list[Finding]]:
    """The readable photos, in order and as yet unlabelled, and the rest."""
    room = KEPT_PIXEL_BYTES // (3 * spec.height * spec.width)

    def inspect(number: int) -> Photo | Finding:
        try:
            photo = read_photo(entries[number], spec)
        except ImageError as error:
            say(f"Skipped {shown_path(entries[number].path)}: {error}")
            return Finding(entries[number], "unusable", str(error))
        return photo if number < room else replace(photo, pixels=None)

    results = list(track(parallel_map(inspect, range(len(entries))), description, len(entries)))
    return (
        [result for result in results if isinstance(result, Photo)],
        [result for result in results if isinstance(result, Finding)],
    )


def copy_numbers(photos: Sequence[Photo]) -> list[int]:
    """A number that each photo shares with its resized or recompressed copies."""
    if not photos:
        return []
    digests = np.array([photo.digest for photo in photos], np.uint64)
    numbers: list[int] = group_copies(digests, np.stack([p.sketch for p in photos])).tolist()
    return numbers


def digests_of(photos: Sequence[Photo]) -> set[int]:
    return {digest for photo in photos for digest in (photo.digest, *photo.copies)}


def labels_of(photos: Sequence[Photo]) -> Indices:
    return np.array([photo.label for photo in photos], np.intp)


def groups_of(photos: Sequence[Photo]) -> Indices:
    """Numbered from 0."""
    return np.unique(np.array([p.group for p in photos], np.uint64), return_inverse=True)[1]


def pixels_of(photos: Sequence[Photo], spec: InputSpec) -> Pixels:
    return np.stack(list(parallel_map(lambda photo: photo.read(spec), photos)))


def pixel_batches(photos: Sequence[Photo], spec: InputSpec, description: str) -> Iterator[Pixels]:
    """Yield uint8 [N, H, W, 3] batches, with only a few in memory."""
    batches = [photos[at : at + BATCH] for at in range(0, len(photos), BATCH)]
    decoded = parallel_map(lambda part: np.stack([p.read(spec) for p in part]), batches, 4)
    return track(decoded, f"{description}, in batches", len(batches))


def short_name(path: Path) -> str:
    return Path(*shown_path(path).parts[-3:]).as_posix()


def _taken_at(path: Path) -> float:
    try:
        with Image.open(path, formats=("JPEG", "TIFF", "WEBP")) as image:
            stamp = image.getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal]
        return datetime.strptime(stamp[:19], "%Y:%m:%d %H:%M:%S").replace(tzinfo=UTC).timestamp()
    except Exception:  # Most photos have no time, and Pillow fails in many ways on a broken one.
        return math.nan
