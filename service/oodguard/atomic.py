"""Writing a file or a folder whole or not at all."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a free path. What the block makes there is synced, and then takes `target`'s place.

    What a killed writer of the same target left behind is cleared away first.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    for lock in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.lock"):
        try:
            with FileLock(lock, timeout=0):  # A live writer holds its own.
                _clear(lock, target)
        except Timeout, OSError:
            continue
        lock.unlink(missing_ok=True)
    lock = target.with_name(f".{target.name}.{secrets.token_hex(4)}.lock")
    draft = lock.with_suffix(".new")
    try:
        with FileLock(lock):
            try:
                yield draft
                _sync(draft)
                if target.is_dir():  # A folder cannot be renamed over another.
                    target.rename(lock.with_suffix(".old"))
                draft.replace(target)
            finally:
                _clear(lock, target)
    finally:
        lock.unlink(missing_ok=True)


def write_whole(target: Path, content: bytes) -> None:
    with replacing(target) as draft:
        draft.write_bytes(content)


def _sync(draft: Path) -> None:
    for path in draft.iterdir() if draft.is_dir() else [draft]:
        if path.is_file() and not path.is_symlink() and os.access(path, os.W_OK):
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def _clear(lock: Path, target: Path) -> None:
    draft, retired = lock.with_suffix(".new"), lock.with_suffix(".old")
    if retired.exists() and not target.exists():
        retired.rename(target)
    for leftover in (draft, retired):
        if leftover.is_dir():
            shutil.rmtree(leftover, ignore_errors=True)
        else:
            leftover.unlink(missing_ok=True)
