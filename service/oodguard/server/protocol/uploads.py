"""Request bodies: read within limits, held in memory only, and understood by their bytes."""

import asyncio
import io
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from oodguard.errors import SlowUploadError, TooLargeError, UsageError
from oodguard.images import Pixels
from oodguard.server.protocol.budget import Budget
from oodguard.server.protocol.json_bodies import JSON_OBJECT, from_base64, parse_object

MAX_REQUEST_BYTES = 256_000_000
MAX_FIELDS = 32
# An upload must average this rate after its first seconds, or it could hold its budget for ever.
GRACE_SECONDS, SLOWEST_BYTES_PER_SECOND = 30, 50_000
SMALL_BODY_BYTES = 262_144
# A sound form takes a small part of this much CPU time to parse, and a crafted one minutes.
FORM_SECONDS, FORM_SECONDS_PER_FILE, FORM_SECONDS_PER_BYTE = 2, 0.001, 4e-8

Parsed = TypeVar("Parsed")

# One thread, because parsing takes a few times the body's size in memory.
_parser_thread = ThreadPoolExecutor(1, "parser")


@dataclass(frozen=True)
class NamedFile:
    name: str
    content: bytes | Pixels


@dataclass(frozen=True)
class Body:
    """A multipart body has `files` and `fields`; any other has `raw`."""

    raw: bytes | None = None
    files: list[NamedFile] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)

    def json(self) -> dict[str, Any]:
        """Parse a body that holds options, and no image."""
        _check_length(len(self.raw or b""), SMALL_BODY_BYTES)
        return parse_object(self.raw or b"")

    def options(self) -> dict[str, Any]:
        """The JSON, or a form's fields, less those that a browser sends though left blank."""
        return {k: v for k, v in self.fields.items() if v} if self.raw is None else self.json()

    async def parse(self, parser: Callable[[], Parsed]) -> Parsed:
        """Call `parser`: off the event loop, unless the body is small."""
        if len(self.raw or b"") <= SMALL_BODY_BYTES:
            return parser()
        return await asyncio.get_running_loop().run_in_executor(_parser_thread, parser)

    async def single_image(self) -> NamedFile:
        if (raw := self.raw) is None:
            if len(self.files) != 1:
                raise UsageError("The form has no file; send one, as in `-F image=@photo.jpg`.")
            return self.files[0]
        if not JSON_OBJECT.match(raw):
            return NamedFile("", raw)
        return NamedFile("", await self.parse(lambda: from_base64(parse_object(raw).get("image"))))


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
            content = io.BytesIO()  # Joining the chunks would take twice the memory.
            async for chunk in chunks:
                content.write(chunk)
            yield Body(raw=content.getvalue())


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


async def _timed(chunks: AsyncIterator[bytes], seconds: float) -> AsyncGenerator[bytes, None]:
    """Pass the chunks on until their reader is `seconds` of CPU time over its allowance."""
    async for chunk in chunks:
        started = time.thread_time()
        yield chunk
        seconds += FORM_SECONDS_PER_BYTE * len(chunk) - (time.thread_time() - started)
        if seconds < 0:
            raise UsageError("The multipart form cannot be read: it takes too long to parse.")


async def _read_form(request: Request, chunks: AsyncGenerator[bytes, None], max_files: int) -> Body:
    chunks = _timed(chunks, FORM_SECONDS + FORM_SECONDS_PER_FILE * max_files)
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
