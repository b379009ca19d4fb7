"""Features kept on disk by graph and pixels, so that a second fit does not run the network."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from oodguard.atomic import replacing
from oodguard.errors import UsageError, listing
from oodguard.folders import default_cache as default_cache
from oodguard.folders import make_cache as make_cache
from oodguard.runtime.engine import Floats
from oodguard_training.data.loading import parallel_map
from oodguard_training.data.photos import Photo
from oodguard_training.progress import say, track

LARGEST_CACHE_BYTES = 2_000_000_000


class FeatureCache:
    """One graph's rows by pixel digest. With no folder, they last as long as this object."""

    def __init__(self, folder: Path | None, key: str) -> None:
        self._file = folder and folder / f"{key}.features"
        self._rows: dict[int, Floats] = {}
        try:
            if self._file and self._file.exists():
                stored = load_file(self._file)
                if stored["checksum"] != _checksum(stored["digests"], stored["rows"]):
                    raise ValueError("it is damaged")
                self._rows = dict(zip(stored["digests"].tolist(), stored["rows"], strict=True))
                self._file.touch()
        except (OSError, SafetensorError, KeyError, ValueError, TypeError) as error:
            say(f"The cache {self._file} is not used: {error}")

    def rows_of(
        self,
        photos: Sequence[Photo],
        run: Callable[[Sequence[Photo]], Floats],
        batch_size: int,
        description: str,
    ) -> Floats:
        """One row for each photo. `run` computes those that are not yet known."""
        if missing := [photo for photo in photos if photo.digest not in self._rows]:
            batches = [missing[at : at + batch_size] for at in range(0, len(missing), batch_size)]
            done = (row for part in parallel_map(run, batches) for row in part)
            for photo, row in zip(missing, track(done, description, len(missing)), strict=True):
                self._rows[photo.digest] = row
            if self._file:
                self._save(self._file)
        rows = np.stack([self._rows[photo.digest] for photo in photos])
        if broken := [
            str(photos[int(at)].path) for at in np.flatnonzero(~np.isfinite(rows).all(1))
        ]:
            raise UsageError(f"The network's output is not finite on: {listing(broken, 10)}.")
        return rows

    def _save(self, file: Path) -> None:
        most = LARGEST_CACHE_BYTES // next(iter(self._rows.values())).nbytes
        kept = list(self._rows)[-most:]
        digests, rows = np.array(kept, np.uint64), np.stack([self._rows[each] for each in kept])
        try:
            make_cache(file.parent)
            with replacing(file) as draft:
                save_file(
                    {"digests": digests, "rows": rows, "checksum": _checksum(digests, rows)}, draft
                )
                draft.chmod(0o600)
            _prune(file.parent)
        except (OSError, SafetensorError) as error:
            say(f"The features are not cached, as {file} cannot be written: {error}")


def _checksum(digests: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.array([zlib.crc32(rows.data, zlib.crc32(digests.data))], np.uint32)


def _prune(folder: Path) -> None:
    """Drop the files used longest ago."""
    newest, *others = sorted(folder.glob("*.features"), key=lambda file: -file.stat().st_mtime)
    total = newest.stat().st_size
    for file in others:
        if (total := total + file.stat().st_size) > LARGEST_CACHE_BYTES:
            file.unlink()
