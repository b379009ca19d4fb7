"""Photos decoded once into a memory-mapped file, so that a pool may be larger than memory."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from oodguard.errors import ImageError, UsageError
from oodguard.images import InputSpec, Pixels, decode
from oodguard_training.loading import parallel_map
from oodguard_training.progress import say, track


def cache_key(paths: Sequence[Path], spec: InputSpec) -> str:
    """A name that changes if any file, their order or the way they are decoded does."""
    digest = hashlib.sha256(spec.model_dump_json().encode())
    for path in paths:
        status = path.stat() if path.exists() else None
        stamp = status and (status.st_size, status.st_mtime_ns)
        digest.update(os.fsencode(f"{path.absolute()}\0{stamp}\0"))
    return digest.hexdigest()[:24]


def cached_pixels(paths: Sequence[Path], spec: InputSpec, cache: Path, name: str) -> Pixels:
    """The readable photos among `paths`, in order, as a read-only uint8 [N, H, W, 3] array."""
    file = cache / f"{cache_key(paths, spec)}.pixels"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # The processes of one machine all ask at once; one decodes while the others wait.
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                _decode_into(file, paths, spec, name)
    except OSError as error:
        raise UsageError(f"The cache {cache} cannot be written: {error.strerror}.") from error
    return np.memmap(file, np.uint8, mode="r").reshape(-1, spec.height, spec.width, 3)


def _decode_into(file: Path, paths: Sequence[Path], spec: InputSpec, name: str) -> None:
    def read(path: Path) -> bytes:
        try:
            return decode(path, spec).tobytes()
        except ImageError as error:
            say(f"Skipped {path}: {error}")
            return b""

    partial = file.with_suffix(".partial")
    try:
        with partial.open("wb") as stream:
            stream.writelines(track(parallel_map(read, paths), f"Decoding {name}", len(paths)))
            if not stream.tell():
                raise UsageError(f"None of the {name} can be read.")
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
