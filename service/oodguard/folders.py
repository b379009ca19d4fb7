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
    """List the images at any depth below `folder`, in a stable order.

    A file counts if its name or its first bytes say so: a broken `.jpg` is then reported rather
    than passed over, as is an unsupported format, and a photo with no extension is still found.
    """
    if not is_folder(folder):
        raise UsageError(f"{folder} is not a folder.")
    return _images_below(Path(folder), frozenset())


def _images_below(folder: Path, ancestors: frozenset[Path]) -> list[Path]:
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return []
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UsageError(f"The folder {folder} cannot be read: {error.strerror}.") from error
    images: list[Path] = []
    for entry in entries:
        path = folder / entry.name
        if is_clutter(entry.name):
            continue
        if is_folder(path):
            images += _images_below(path, ancestors | {real})
        elif path.suffix.lower() in IMAGE_SUFFIXES or _starts_as_image(path):
            images.append(path)
    return images


def _starts_as_image(path: Path) -> bool:
    try:
        if not path.is_file():  # Opening a pipe would wait for its writer.
            return False
        with path.open("rb") as file:
            return format_of(file.read(SIGNATURE_BYTES)) is not None
    except OSError:
        return False
