"""JSON and base64 from clients, parsed at a cost that the body's length bounds."""

import base64
import io
import json
import re
from codecs import BOM_UTF8
from typing import Any

from oodguard.errors import InvalidValueError, TooLargeError, UsageError

# Each value becomes a Python object of up to 200 bytes, and the parser holds the GIL throughout.
MAX_VALUES = 50_000
# One character past Latin-1 makes Python store a whole string at up to 4 bytes a character.
MAX_UNICODE_BYTES = 32_000_000
# Long work is done in pieces of this size, between which other threads get the GIL.
PIECE_BYTES = 262_144

JSON_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s{0,4096}+\{")
DATA_URI = re.compile(r"\s{0,200}+data:[^,]{0,200},")
URL = re.compile(r"\s{0,200}+[A-Za-z][A-Za-z0-9+.-]{0,20}://")
URL_SAFE_ALPHABET = bytes.maketrans(b"-_", b"+/")


def parse_object(raw: bytes) -> dict[str, Any]:
    if not JSON_OBJECT.match(raw):
        raise UsageError("The body must be a JSON object.")
    if count(raw, b",", b"[", b"{", most=MAX_VALUES) > MAX_VALUES:
        raise UsageError(f"The body is not valid JSON of at most {MAX_VALUES:,} values.")
    if len(raw) > MAX_UNICODE_BYTES and _has_wide_characters(raw):
        raise TooLargeError(f"JSON of more than {MAX_UNICODE_BYTES:,} bytes must be ASCII text.")
    try:
        document: dict[str, Any] = json.loads(raw.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The body is not valid JSON: {error}.") from error
    return document


def count(raw: bytes, *characters: bytes, most: int) -> int:
    """Count single characters, stopping early once there are more than `most`."""
    found = 0
    for start in range(0, len(raw), PIECE_BYTES):
        found += sum(raw.count(each, start, start + PIECE_BYTES) for each in characters)
        if found > most:
            break
    return found


def from_base64(text: object) -> bytes:
    """Decode base64 or a data URI: wrapped or not, padded or not, in either alphabet."""
    if not isinstance(text, str):
        raise InvalidValueError('JSON must hold the image as {"image": "<base64 or data URI>"}.')
    if URL.match(text):
        raise InvalidValueError("The server never fetches a URL; send the image's bytes.")
    prefix = DATA_URI.match(text)
    decoded, pending = io.BytesIO(), b""
    try:
        for start in range(prefix.end() if prefix else 0, len(text), PIECE_BYTES):
            piece = text[start : start + PIECE_BYTES].encode("ascii")
            pending += piece.translate(URL_SAFE_ALPHABET, b" \t\r\n")
            whole = max(0, len(pending) // 4 * 4 - 4)  # The last group may be padded.
            decoded.write(base64.b64decode(pending[:whole], validate=True))
            pending = pending[whole:]
        decoded.write(base64.b64decode(pending + b"=" * (-len(pending) % 4), validate=True))
    except ValueError as error:
        raise UsageError(f"`image` is not valid base64: {error}.") from error
    return decoded.getvalue()


def _has_wide_characters(raw: bytes) -> bool:
    for start in range(len(BOM_UTF8) if raw.startswith(BOM_UTF8) else 0, len(raw), PIECE_BYTES):
        piece = raw[start : start + PIECE_BYTES + len(rb"\u00")]
        if not piece.isascii() or re.search(rb"\\u(?!00)..", piece):
            return True
    return False
