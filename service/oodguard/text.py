"""Reading users' text, and showing it without letting it act as anything but text."""

from pathlib import Path

from oodguard.errors import UsageError

MAX_TEXT_BYTES = 256_000_000


def printable(text: object) -> str:
    """Escape control characters and undecodable bytes, which a terminal would obey or choke on."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in str(text)
    )


def spreadsheet_safe(text: str) -> str:
    """Keep a spreadsheet from running a CSV cell as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def read_text(file: Path) -> str:
    """Read a text file that a user wrote."""
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_TEXT_BYTES + 1)
        if len(content) > MAX_TEXT_BYTES:
            raise UsageError(f"{file} is larger than the limit of {MAX_TEXT_BYTES:,} bytes.")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{file}, line {line} is not UTF-8. Save it as UTF-8 (in a spreadsheet, CSV UTF-8)."
        ) from error
