"""Labelled images as a zip of class/image.png, the layout that `fit` and `add-class` read."""

import hashlib
import io
import re
import zipfile
from collections.abc import Iterable, Iterator

from oodguard.folders import is_clutter

LONGEST_FOLDER_BYTES = 200
UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*]|%(?=[0-9A-F]{2})|[. ]\Z')
WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def folder_name(label: str) -> str:
    """Make a label one visible folder on any system. Ordinary names stay as they are."""
    name = UNSAFE.sub(lambda found: _escaped(found[0]), label) or "%00"
    if is_clutter(name) or WINDOWS_DEVICE.fullmatch(name):
        name = _escaped(name[0]) + name[1:]
    if len(encoded := name.encode()) > LONGEST_FOLDER_BYTES:
        start = encoded[:LONGEST_FOLDER_BYTES].decode(errors="ignore")
        return f"{start}-{hashlib.sha256(encoded).hexdigest()[:8]}"
    return name


def zipped(files: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
    """Yield an archive piece by piece, holding one file at a time."""
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name, content in files:
            archive.writestr(name, content)
            yield pipe.take()
    yield pipe.take()


def _escaped(character: str) -> str:
    return f"%{ord(character):02X}"


class _Pipe(io.BytesIO):
    """Told that it cannot seek, zipfile never returns to what it has written."""

    def tell(self) -> int:
        raise OSError("not seekable")

    def take(self) -> bytes:
        written = self.getvalue()
        self.truncate(self.seek(0))
        return written
