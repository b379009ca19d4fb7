"""Multipart forms, with the part headers that real clients write or leave out."""

import binascii
import io
import re
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from oodguard.errors import TooLargeError, UsageError
from oodguard.formats import format_of
from oodguard.server.protocol.json_bodies import DATA_URI, from_base64

MAX_FIELDS, MAX_FIELD_BYTES, MAX_PART_HEADERS = 32, 65_536, 32
# A sound form takes a small part of this much CPU time to parse, and a crafted one minutes.
FORM_SECONDS, FORM_SECONDS_PER_FILE, FORM_SECONDS_PER_BYTE = 2, 0.001, 4e-8
EXTENDED_FILENAME = re.compile(r";\s*filename\*=\"?[\w-]*'[\w-]*'([^;\"]*)", re.IGNORECASE)
BASE64_START = re.compile(rb"[\w+/-]{44}")


@dataclass
class Part:
    headers: dict[str, str] = field(default_factory=dict)
    content: bytes = b""
    name: str = ""
    filename: str = ""

    def read_disposition(self) -> None:
        disposition = self.headers.get("content-disposition", "")
        options = parse_options_header(disposition)[1]
        self.name = options.get(b"name", b"").decode(errors="replace")
        self.filename = options.get(b"filename", b"").decode(errors="replace")
        if extended := EXTENDED_FILENAME.search(disposition):  # as .NET writes it
            self.filename = unquote(extended[1])

    def may_be_encoded(self) -> bool:
        """Some clients announce base64 and send plain bytes; others send base64 unannounced."""
        if self._transfer_encoding() == "quoted-printable":
            return True
        if format_of(self.content):
            return False
        return self._transfer_encoding() == "base64" or self._is_base64_image()

    def undo_transfer_encoding(self) -> None:
        if self._transfer_encoding() == "quoted-printable":
            self.content = binascii.a2b_qp(self.content)
            return
        with suppress(UsageError):  # Then it is reported as an image that cannot be read.
            self.content = from_base64(self.content.decode("latin-1"))

    def text(self) -> str | None:
        """Its value, if it is a field. Many clients give a file no filename."""
        is_image = format_of(self.content) or self.headers.get("content-type", "")[:6] == "image/"
        if self.filename or is_image or len(self.content) > MAX_FIELD_BYTES:
            return None
        try:
            return self.content.decode()
        except UnicodeDecodeError:
            return None

    def _transfer_encoding(self) -> str:
        return self.headers.get("content-transfer-encoding", "").strip().lower()

    def _is_base64_image(self) -> bool:
        if start := BASE64_START.match(self.content):
            return format_of(from_base64(start[0].decode())) is not None
        return DATA_URI.match(self.content[:500].decode("latin-1")) is not None


class _Collector:
    """The parser's callbacks. Parts stay in memory: a user's photo is never spilled to disk."""

    def __init__(self, max_files: int) -> None:
        self.parts: list[Part] = []
        self.is_complete = False
        self._max_files, self._files = max_files, 0
        self._header, self._value, self._content = b"", b"", io.BytesIO()

    def on_part_begin(self) -> None:
        if len(self.parts) - self._files > self._max_files + MAX_FIELDS:
            raise UsageError("The multipart form cannot be read: it has too many fields.")
        self.parts.append(Part())

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def on_header_end(self) -> None:
        name = self._header.decode("latin-1").lower()
        self.parts[-1].headers[name] = self._value.decode("latin-1")
        self._header = self._value = b""

    def on_headers_finished(self) -> None:
        self.parts[-1].read_disposition()
        self._files += bool(self.parts[-1].filename)
        check_counts(self._files, 0, self._max_files)

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self._content.write(data[start:end])

    def on_part_end(self) -> None:
        self.parts[-1].content, self._content = self._content.getvalue(), io.BytesIO()

    def on_end(self) -> None:
        self.is_complete = True


def boundary_of(content_type: str) -> bytes | None:
    """None unless the header announces a form that can be parsed."""
    is_form = content_type[:10].lower() == "multipart/"
    return parse_options_header(content_type)[1].get(b"boundary") or None if is_form else None


async def read_parts(chunks: AsyncIterator[bytes], boundary: bytes, max_files: int) -> list[Part]:
    collector, seconds = _Collector(max_files), FORM_SECONDS + FORM_SECONDS_PER_FILE * max_files
    callbacks = {name: getattr(collector, name) for name in dir(collector) if name[:3] == "on_"}
    try:
        parser = MultipartParser(boundary, callbacks, max_header_count=MAX_PART_HEADERS)  # type: ignore[arg-type]
        async for chunk in chunks:
            started = time.thread_time()
            parser.write(chunk)
            seconds += FORM_SECONDS_PER_BYTE * len(chunk) - (time.thread_time() - started)
            if seconds < 0:
                raise UsageError("The multipart form cannot be read: it takes too long to parse.")
        parser.finalize()
    except FormParserError as error:
        raise UsageError(f"The multipart form cannot be read: {error}.") from error
    if not collector.is_complete:
        raise UsageError("The multipart form is cut short: its closing boundary is missing.")
    return collector.parts


def check_counts(files: int, fields: int, max_files: int) -> None:
    if fields > MAX_FIELDS:
        raise UsageError("The multipart form cannot be read: it has too many fields.")
    if files <= max_files:
        return
    if max_files == 0:
        raise UsageError("This route takes JSON, not a multipart form.")
    if max_files == 1:
        raise UsageError("This route takes one file; send more to /predict/batch.")
    raise TooLargeError(f"The request has more than the limit of {max_files} files.")
