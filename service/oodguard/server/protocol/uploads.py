"""Request bodies: read within limits, held in memory only, and understood by their bytes."""

import asyncio
import base64
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from oodguard.errors import InvalidValueError, SlowUploadError, TooLargeError, UsageError
from oodguard.server.protocol.budget import Budget

MAX_REQUEST_BYTES = 256_000_000
MAX_FIELDS = 32
# An upload must average this rate after its first seconds, or it could hold its budget for ever.
GRACE_SECONDS, SLOWEST_BYTES_PER_SECOND = 30, 50_000

JSON_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{")
DATA_URI = re.compile(r"\s*data:[^,]{0,200},")
URL = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]{0,20}://")
URL_SAFE_ALPHABET = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class NamedFile:
    name: str
    content: bytes


@dataclass(frozen=True)
class Body:
    """A multipart body has `files` and `fields`; any other has `raw`."""

    raw: bytes | None = None
    files: list[NamedFile] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)

    def json(self) -> dict[str, Any]:
        if not JSON_OBJECT.match(self.raw or b""):
            raise UsageError("The body must be a JSON object.")
        try:
            document: dict[str, Any] = json.loads(self.raw or b"")
        except (ValueError, RecursionError) as error:
            raise UsageError(f"The body is not valid JSON: {error}.") from error
        return document

    def single_image(self) -> NamedFile:
        if self.raw is None:
            if len(self.files) != 1:
                raise UsageError("The form has no file; send one, as in `-F image=@photo.jpg`.")
            return self.files[0]
        is_json = JSON_OBJECT.match(self.raw)
        return NamedFile("", from_base64(self.json().get("image")) if is_json else self.raw)


@asynccontextmanager
async def read_body(
    request: Request, budget: Budget, max_bytes: int, max_files: int, patience: float
) -> AsyncIterator[Body]:
    """Read the body, which counts against `budget` until the block ends.

    An upload that sends nothing for `patience` seconds is refused.
    """
    max_bytes = min(max_bytes, budget.capacity)
    declared = int(request.headers.get("content-length", 0))
    _check_length(declared, max_bytes)
    budget.check(declared)
    with budget.account() as take:
        chunks = _chunks(request, take, max_bytes, patience)
        if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            yield await _read_form(request, chunks, max_files)
        else:
            yield Body(raw=b"".join([chunk async for chunk in chunks]))


def from_base64(text: object) -> bytes:
    """Decode base64 or a data URI: wrapped or not, padded or not, in either alphabet."""
    if not isinstance(text, str):
        raise InvalidValueError('JSON must hold the image as {"image": "<base64 or data URI>"}.')
    if URL.match(text):
        raise InvalidValueError("The server never fetches a URL; send the image's bytes.")
    prefix = DATA_URI.match(text)
    try:
        encoded = text[prefix.end() if prefix else 0 :].encode("ascii")
        encoded = encoded.translate(URL_SAFE_ALPHABET, b" \t\r\n")
        return base64.b64decode(encoded + b"=" * (-len(encoded) % 4), validate=True)
    except ValueError as error:
        raise UsageError(f"`image` is not valid base64: {error}.") from error


async def _chunks(
    request: Request, take: Callable[[int], None], max_bytes: int, patience: float
) -> AsyncGenerator[bytes, None]:
    # The budget is taken as bytes arrive, so a client cannot hold it by only declaring a length.
    clock = asyncio.get_running_loop().time
    received, started, more = 0, clock(), True
    while more:
        deadline = started + GRACE_SECONDS + received / SLOWEST_BYTES_PER_SECOND
        try:
            async with asyncio.timeout_at(min(deadline, clock() + patience)):
                message = await request.receive()
        except TimeoutError as error:
            raise SlowUploadError("The upload stalled or is too slow.") from error
        if message["type"] == "http.disconnect":
            raise UsageError("The client left before the upload ended.")
        chunk, more = message.get("body", b""), message.get("more_body", False)
        received += len(chunk)
        _check_length(received, max_bytes)
        take(len(chunk))
        yield chunk


class _FormParser(MultiPartParser):
    spool_max_size = MAX_REQUEST_BYTES  # never spill a user's photo to disk
    complete = False

    def on_end(self) -> None:
        self.complete = True


async def _read_form(request: Request, chunks: AsyncGenerator[bytes, None], max_files: int) -> Body:
    parser = _FormParser(
        request.headers, chunks, max_files=max_files, max_fields=MAX_FIELDS, max_part_size=65_536
    )
    try:
        form = await parser.parse()
    except MultiPartException as error:
        if not error.message.startswith("Too many files"):
            raise UsageError(f"The multipart form cannot be read: {error.message}") from error
        if max_files == 0:
            raise UsageError("This route takes JSON, not a multipart form.") from error
        if max_files == 1:
            raise UsageError("This route takes one file; send more to /predict/batch.") from error
        raise TooLargeError(f"The request has more than the limit of {max_files} files.") from error
    if not parser.complete:  # the parser would silently drop the last file
        raise UsageError("The multipart form is cut short: its closing boundary is missing.")
    body = Body()
    for name, value in form.multi_items():
        if isinstance(value, UploadFile):
            body.files.append(NamedFile(value.filename or name, await value.read()))
            value.file.close()
        else:
            body.fields[name] = value
    return body


def _check_length(length: int, max_bytes: int) -> None:
    if length > max_bytes:
        raise TooLargeError(f"The request is larger than the limit of {max_bytes:,} bytes.")
