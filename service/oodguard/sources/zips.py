"""Unpacking a zip."""

import shutil
import stat
import zipfile
import zlib
from pathlib import Path

from oodguard.errors import UsageError
from oodguard.folders import is_clutter
from oodguard.sources.unpacking import Unpacked

DEEPEST = 32
ENCRYPTED, UTF8_NAME = 0x1, 0x800
MADE_ON_UNIX = (3, 19)  # Unix and macOS


def unpack_zip(file: Path, into: Unpacked) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            members = [(each, parts) for each in archive.infolist() if (parts := _place_of(each))]
            for member, parts in members:
                _check(file, member, parts)
            # zipfile never gives more of a member than its declared size.
            folders = {parts[:depth] for _, parts in members for depth in range(1, len(parts))}
            into.reserve(sum(each.file_size for each, _ in members), len(members) + len(folders))
            for member, parts in members:
                try:
                    with archive.open(member) as packed, into.create(parts) as unpacked:
                        shutil.copyfileobj(packed, unpacked)
                except (FileExistsError, NotADirectoryError) as error:
                    raise UsageError(f"{file} holds {'/'.join(parts)!r} twice.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise UsageError(f"The zip {file} is cut short or damaged: {error}.") from error
    except OSError as error:
        raise UsageError(f"The zip {file} cannot be unpacked: {error.strerror}.") from error


def _place_of(member: zipfile.ZipInfo) -> tuple[str, ...]:
    """Its folders and name; nothing for a folder, a link or a system's clutter."""
    name = member.filename
    if member.create_system in MADE_ON_UNIX and not member.flag_bits & UTF8_NAME:
        # These systems write UTF-8 without setting the flag.
        name = member.orig_filename.encode("cp437").decode(errors="replace")
    name = name.replace("\\", "/")  # as PowerShell writes it
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    is_file = not name.endswith("/") and not stat.S_ISLNK(member.external_attr >> 16)
    return parts if is_file and not any(is_clutter(p) and p != ".." for p in parts) else ()


def _check(file: Path, member: zipfile.ZipInfo, parts: tuple[str, ...]) -> None:
    if member.flag_bits & ENCRYPTED:
        problem = "has a password"
    # Only these two can be unpacked in bounded memory.
    elif member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        problem = "is not compressed with Deflate"
    elif len(parts) > DEEPEST:
        problem = f"is more than {DEEPEST} folders deep"
    else:
        return
    raise UsageError(f"In {file}, {parts[-1]!r} {problem}. Unpack the zip, and give the folder.")
