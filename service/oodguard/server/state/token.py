"""The admin token that a server generates when none is configured."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from oodguard.errors import StateError, UsageError

TOKEN_FILE = "admin-token"


def ensure_token(folder: Path) -> str:
    """Return the state folder's token, making one that its owner alone can read."""
    if not (folder / TOKEN_FILE).exists():
        try:
            # A link publishes the file whole, and loses the race if another server got there first.
            with tempfile.NamedTemporaryFile("w", dir=folder) as draft, suppress(FileExistsError):
                print(secrets.token_urlsafe(32), file=draft, flush=True)
                os.fsync(draft.fileno())
                os.link(draft.name, folder / TOKEN_FILE)
        except OSError as error:
            raise StateError(f"No token can be written in {folder}: {error.strerror}.") from error
    return stored_token(folder)


def stored_token(folder: Path) -> str:
    path = folder / TOKEN_FILE
    try:
        token = path.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"The admin token cannot be read ({error}). Set OODGUARD_ADMIN_TOKEN, or give the "
            "server's --state folder."
        ) from error
    if not (token and token.isascii() and token.isprintable()):
        raise UsageError(f"{path} holds no usable token: delete it, and restart the server.")
    return token
