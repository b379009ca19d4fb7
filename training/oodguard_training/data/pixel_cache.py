"""Photos decoded once into a memory-mapped file, so that a pool may be larger than memory."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from oodguard.atomic import replacing
from oodguard.errors import UsageError
from oodguard.images import InputSpec, Pixels, pixel_digest
from oodguard_training.data.feature_cache import make_cache
from oodguard_training.data.photos import Photo, pixel_batches


def content_key(photos: Sequence[Photo]) -> str:
    """A name that changes if any pixel, or the photos' order, does."""
    digests = np.array([photo.digest for photo in photos], "<u8")
    return hashlib.sha256(digests.data).hexdigest()[:24]


def cached_pixels(photos: Sequence[Photo], spec: InputSpec, cache: Path, name: str) -> Pixels:
    """The photos, in order, as a read-only uint8 [N, H, W, 3] array."""
    file = cache / f"{content_key(photos)}.pixels"
    try:
        make_cache(cache)
        # The processes of one machine all ask at once; one decodes while the others wait.
        with FileLock(file.with_suffix(".lock")):
            if (pixels := _read(file, photos, spec)) is None:
                with replacing(file) as draft:
                    draft.touch(0o600)
                    with draft.open("wb") as stream:
                        batches = pixel_batches(photos, spec, f"Caching {name}")
                        stream.writelines(batch.tobytes() for batch in batches)
                pixels = _read(file, photos, spec)
    except OSError as error:
        raise UsageError(f"The cache {cache} cannot be written: {error.strerror}.") from error
    if pixels is None:
        raise UsageError(f"Some {name} changed while they were being read; run it again.")
    return pixels


def _read(file: Path, photos: Sequence[Photo], spec: InputSpec) -> Pixels | None:
    """None unless the file holds exactly these photos."""
    shape = (len(photos), spec.height, spec.width, 3)
    if not file.exists() or file.stat().st_size != np.prod(shape):
        return None
    pixels = np.memmap(file, np.uint8, "r", shape=shape)
    pairs = zip(pixels, photos, strict=True)
    return pixels if all(pixel_digest(row) == photo.digest for row, photo in pairs) else None
