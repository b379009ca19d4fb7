"""Finding the images in folders as people keep them."""

import os
from pathlib import Path

from oodguard.errors import UsageError
from oodguard.formats import IMAGE_SUFFIXES, SIGNATURE_BYTES, format_of

SYSTEM_FOLDERS = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


def is_clutter(name: str) -> bool:
    """Tell whether an operating system or a tool, rather than the user, made this entry."""
    return name.startswith(".") or name in SYSTEM_FOLDERS


def is_folder(path: str | os.PathLike[str]) -> bool:
    """Unlike `is_dir`, never raise: not for a link to itself, a long name or a closed parent."""
    return os.path.isdir(path)  # noqa: PTH112


def find_images(folder: str | os.PathLike[str]) -> list[Path]:
    """List the images at any depth below `folder`, in a stable order."""
    return list(filter(is_image, find_files(folder)))


def find_files(folder: str | os.PathLike[str]) -> list[Path]:
    if not is_folder(folder):
        raise UsageError(f"{folder} is not a folder.")
    return _files_below(Path(folder), frozenset())


def is_image(path: Path) -> bool:
    """A file counts if its name or its first bytes say so.

    A broken `.jpg` is then reported rather than passed over, as is an unsupported format, and a
    photo with no extension is still found.
    """
    return path.suffix.lower() in IMAGE_SUFFIXES or _starts_as_image(path)


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "oodguard"


def make_cache(folder: Path) -> None:
    """Caches hold users' pixels and features, which are for their eyes alone."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder == default_cache():
        folder.chmod(0o700)


def _files_below(folder: Path, ancestors: frozenset[Path]) -> list[Path]:
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return []
    try:
        names = sorted(entry.name for entry in os.scandir(folder))
    except OSError as error:
        raise UsageError(f"The folder {folder} cannot be read: {error.strerror}.") from error
    files: list[Path] = []
    for path in (folder / name for name in names if not is_clutter(name)):
        files += _files_below(path, ancestors | {real}) if is_folder(path) else [path]
    return files


def _starts_as_image(path: Path) -> bool:
    try:
        if not path.is_file():  # Opening a pipe would wait for its writer.
            return False
        with path.open("rb") as file:
            return format_of(file.read(SIGNATURE_BYTES)) is not None
    except OSError:
        return False
