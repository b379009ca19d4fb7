"""Finding the images in folders as people keep them."""

import os
from pathlib import Path

from oodguard.errors import UsageError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".gif"}
    | {".bmp", ".tif", ".tiff", ".heic", ".heif", ".hif"}
)
SYSTEM_FOLDERS = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})
MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
BRANDS = (b"WEBP", b"avif", b"avis", b"heic", b"heix", b"mif1")


def is_clutter(name: str) -> bool:
    """Tell whether an operating system or a tool, rather than the user, made this entry."""
    return name.startswith(".") or name in SYSTEM_FOLDERS


def find_images(folder: str | os.PathLike[str]) -> list[Path]:
    """List the images at any depth below `folder`, in a stable order.

    A file counts if its name or its first bytes say so: a broken `.jpg` is then reported rather
    than passed over, and a photo with no extension is still found.
    """
    if not Path(folder).is_dir():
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
        if entry.is_dir():
            images += _images_below(path, ancestors | {real})
        elif path.suffix.lower() in IMAGE_SUFFIXES or (entry.is_file() and _starts_as_image(path)):
            images.append(path)
    return images


def _starts_as_image(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(12)
    except OSError:
        return False
    is_bmp = head.startswith(b"BM") and head[6:10] == bytes(4)
    return head.startswith(MAGIC) or head[8:] in BRANDS or is_bmp
