"""Request bodies: read within limits, held in memory only, and understood by their bytes."""

import asyncio
import io
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request
from starlette.types import Message, Scope

from oodguard.errors import SlowUploadError, TooLargeError, UsageError
from oodguard.formats import format_of
from oodguard.images import Pixels
from oodguard.server.protocol.budget import Budget, Gate
from oodguard.server.protocol.codings import PIECE_BYTES, decoded
from oodguard.server.protocol.forms import Part, boundary_of, check_counts, read_parts
from oodguard.server.protocol.json_bodies import JSON_OBJECT, from_base64, parse_object

MAX_REQUEST_BYTES = 256_000_000
# An upload must average this rate after its first seconds, or it could hold its budget for ever.
GRACE_SECONDS, SLOWEST_BYTES_PER_SECOND = 30, 50_000
SMALL_BODY_BYTES = 262_144
# A key of the ASGI scope, which the connection sets once the whole body is in its buffer.
ARRIVED = "oodguard.arrived"
CODING_HEADERS = frozenset({b"content-encoding", b"transfer-encoding"})


# One thread, because parsing takes a few times the body's size in memory.
_parser_thread = ThreadPoolExecutor(1, "parser")
# Across workers, what is parsed at once adds up to no more than the largest body.
parsing = Gate(MAX_REQUEST_BYTES)


@dataclass(slots=True)
class NamedFile:
    name: str
    content: bytes | Pixels


@dataclass(slots=True)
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

    async def parse[Parsed](self, parser: Callable[[], Parsed]) -> Parsed:
        """Call `parser`: off the event loop, unless the body is small."""
        if len(self.raw or b"") <= SMALL_BODY_BYTES:
            return parser()

        def in_turn() -> Parsed:
            with parsing.hold(len(self.raw or b"")):
                return parser()

        return await asyncio.get_running_loop().run_in_executor(_parser_thread, in_turn)

    async def single_image(self) -> NamedFile:
        if (raw := self.raw) is None:
            if len(self.files) != 1:
                raise UsageError("The form has no file; send one, as in `-F image=@photo.jpg`.")
            return self.files[0]
        if not JSON_OBJECT.match(raw):
            return NamedFile("", raw)
        return NamedFile("", await self.parse(lambda: from_base64(parse_object(raw).get("image"))))


def read_body(
    request: Request, budget: Budget, max_bytes: int, max_files: int, patience: float
) -> AbstractAsyncContextManager[Body]:
    """Read the body, which counts against `budget` until the block ends.

    An upload that sends nothing for `patience` seconds is refused.
    """
    max_bytes, scope = min(max_bytes, budget.capacity), request.scope
    if is_plain_and_whole(scope):
        return _Arrived(request, budget, max_bytes)
    return _streamed(request, budget, max_bytes, max_files, patience)


def is_plain_and_whole(scope: Scope) -> bool:
    """Whether the body has all arrived, and is neither a form nor encoded."""
    if ARRIVED not in scope:
        return False
    for name, value in scope["headers"]:
        if name in CODING_HEADERS or (name == b"content-type" and b"multipart" in value.lower()):
            return False
    return True


class _Arrived:
    """A plain body that is all here needs no timer and no generator, which cost more than it."""

    def __init__(self, request: Request, budget: Budget, max_bytes: int) -> None:
        self._request, self._budget, self._max_bytes = request, budget, max_bytes

    async def __aenter__(self) -> Body:
        body = _plain(raw := _content(await self._request.receive()), "")
        _check_length(len(raw), self._max_bytes)
        self._budget.take(len(raw))
        self._size = len(raw)
        return body

    async def __aexit__(self, *_: object) -> None:
        self._budget.give_back(self._size)


@asynccontextmanager
async def _streamed(
    request: Request, budget: Budget, max_bytes: int, max_files: int, patience: float
) -> AsyncIterator[Body]:
    declared = int(request.headers.get("content-length", 0))
    _check_length(declared, max_bytes)
    budget.check(declared)
    with budget.account() as take:
        inflated = 0

        def count_inflated(size: int) -> None:
            nonlocal inflated
            _check_length(inflated := inflated + size, max_bytes)
            take(size)

        headers = request.headers
        chunks: AsyncIterator[bytes] = _chunks(request, take, max_bytes, patience)
        codings = [*headers.getlist("content-encoding"), *headers.getlist("transfer-encoding")]
        if codings:
            chunks = decoded(chunks, ",".join(codings), count_inflated)
        content_type = headers.get("content-type", "")
        if boundary := boundary_of(content_type):
            yield await _form(
                await read_parts(chunks, boundary, max_files), max_files, count_inflated
            )
            return
        yield _plain(await _joined(chunks), content_type)


def _plain(raw: bytes, content_type: str) -> Body:
    if raw.startswith(b"--") or ("multipart/" in content_type.lower() and not format_of(raw)):
        raise UsageError(
            "The multipart form cannot be read: Content-Type names no boundary. Let the HTTP "
            "client set that header."
        )
    return Body(raw)


def _content(message: Message) -> bytes:
    if message["type"] == "http.disconnect":
        raise UsageError("The client left before the upload ended.")
    content: bytes = message.get("body", b"")
    return content


async def _chunks(
    request: Request, take: Callable[[int], None], max_bytes: int, patience: float
) -> AsyncGenerator[bytes]:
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
        chunk, more = _content(message), message.get("more_body", False)
        received += len(chunk)
        _check_length(received, max_bytes)
        take(len(chunk))
        yield chunk


async def _joined(chunks: AsyncIterator[bytes]) -> bytes:
    content = io.BytesIO()  # `join` would take twice the memory.
    async for chunk in chunks:
        content.write(chunk)
    return content.getvalue()


async def _pieces(content: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(content), PIECE_BYTES):
        yield content[start : start + PIECE_BYTES]


async def _form(parts: list[Part], max_files: int, count_inflated: Callable[[int], None]) -> Body:
    body = Body()
    for part in parts:
        if part.may_be_encoded():
            loop = asyncio.get_running_loop()
            await loop.run_in_executor(_parser_thread, part.undo_transfer_encoding)
        if coding := part.headers.get("content-encoding"):
            part.content = await _joined(decoded(_pieces(part.content), coding, count_inflated))
        if (text := part.text()) is None:
            body.files.append(NamedFile(part.filename or part.name, part.content))
        else:
            body.fields[part.name] = text
    check_counts(len(body.files), len(body.fields), max_files)
    return body


def _check_length(length: int, max_bytes: int) -> None:
    if length > max_bytes:
        raise TooLargeError(f"The request is larger than the limit of {max_bytes:,} bytes.")
