"""A class's name as a folder's name on any system, and back."""

import hashlib
import re
import unicodedata
from urllib.parse import unquote

from oodguard.folders import is_clutter
from oodguard.text import printable

LONGEST_FOLDER_BYTES = 200
UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*]|%(?=[0-9A-Fa-f]{2})|[. ]\Z')
WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
SPLIT_BY_FOLDER = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def folder_name(label: str) -> str:
    """Make a class one visible folder that is not taken for a split. Ordinary names stay."""
    name = UNSAFE.sub(lambda found: _escaped(found[0]), label) or "%00"
    if is_clutter(name) or WINDOWS_DEVICE.fullmatch(name) or name.lower() in SPLIT_BY_FOLDER:
        name = _escaped(name[0]) + name[1:]
    if len(encoded := name.encode(errors="surrogatepass")) > LONGEST_FOLDER_BYTES:
        start = encoded[:LONGEST_FOLDER_BYTES].decode(errors="ignore")
        return f"{start}-{hashlib.sha256(encoded).hexdigest()[:8]}"
    return name


def label_of_folder(folder: str) -> str:
    """Undo `folder_name`. A name that it would not have written, such as `50%20off`, stays."""
    label = unquote(folder)
    return label if folder_name(label) == folder else folder


def class_name(folder: str) -> str:
    """Name a class alike on every system: macOS stores accents as separate characters."""
    return printable(unicodedata.normalize("NFC", label_of_folder(folder)))


def _escaped(character: str) -> str:
    return f"%{ord(character):02X}"
