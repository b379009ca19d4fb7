"""A private folder for the photos inside a zip or a Parquet file, until the process ends."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from oodguard.errors import UsageError
from oodguard.folders import default_cache, make_cache

# Photos hardly compress, so a source that grows more than this is a decompression bomb.
GROWTH, SPARE_BYTES = 20, 1_000_000_000
SHARE_OF_FREE_DISK = 0.8
BLOCK_BYTES = 4096  # What a file or a folder takes, however little it holds.

_sources: dict[Path, Path] = {}


class Unpacked:
    """The folder that stands for `source`, and the bytes that may still be written to it."""

    def __init__(self, source: Path, packed_bytes: int) -> None:
        self._source = source
        self.folder = Path(tempfile.mkdtemp(dir=_own_folder(default_cache())))
        _sources[self.folder] = source
        self._allowed = GROWTH * packed_bytes + SPARE_BYTES
        self._free = int(SHARE_OF_FREE_DISK * shutil.disk_usage(self.folder).free)
        self._taken = 0

    def reserve(self, size: int, entries: int) -> None:
        self._taken += size + BLOCK_BYTES * entries
        if self._taken > self._allowed:
            raise UsageError(
                f"{self._source} unpacks to more than the limit of {self._allowed:,} bytes for "
                "its size. If it is sound, unpack it yourself and give the folder."
            )
        if self._taken > self._free:
            raise UsageError(
                f"There is no room to unpack {self._source} in {default_cache()}. Set "
                "XDG_CACHE_HOME to a folder on a larger disk."
            )

    def create(self, parts: tuple[str, ...]) -> BinaryIO:
        """Open a new file. No link is ever made here, so a path cannot lead out."""
        path = self.folder.joinpath(*parts)
        if ".." in parts or not path.is_relative_to(self.folder):
            raise UsageError(f"{self._source} holds {'/'.join(parts)!r}, which leads out of it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("xb")

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def shown_path(path: Path) -> Path:
    """An unpacked photo as the user knows it, as in `photos.zip/cat/1.jpg`. Others stay."""
    folder = next((parent for parent in path.parents if parent in _sources), None)
    return path if folder is None else _sources[folder] / path.relative_to(folder)


def shown_text(message: str) -> str:
    """`message`, with each unpacked file named as by `shown_path`."""
    for folder, source in _sources.items():
        message = message.replace(str(folder), str(source))
    return message


@cache
def _own_folder(cache_folder: Path) -> Path:
    """Make this process's folder, and clear away those of processes that were killed."""
    try:
        make_cache(cache_folder)
        make_cache(parent := cache_folder / "unpacked")
        with FileLock(parent / "lock"):
            for folder in parent.glob("process-*"):
                try:
                    FileLock(folder / "lock", timeout=0).acquire().lock.release()
                except Timeout, OSError:
                    continue
                shutil.rmtree(folder, ignore_errors=True)
            own = Path(tempfile.mkdtemp(prefix="process-", dir=parent))
            (held := FileLock(own / "lock", thread_local=False)).acquire()
    except OSError as error:
        raise UsageError(
            f"The cache {cache_folder} cannot be written: {error.strerror}. Set XDG_CACHE_HOME."
        ) from error
    atexit.register(shutil.rmtree, own, ignore_errors=True)
    atexit.register(held.release)
    return own
