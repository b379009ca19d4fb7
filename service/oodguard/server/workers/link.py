"""Messages and calls between the coordinator and a worker.

They are pickled, which is safe since they cross socket pairs that have no address.
"""

import asyncio
import itertools
import pickle
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from oodguard.errors import OodguardError
from oodguard.server.monitoring.logs import logger

LENGTH_BYTES = 4

Handlers = Mapping[str, Callable[..., Awaitable[Any]]]


def frame(message: object) -> bytes:
    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(content).to_bytes(LENGTH_BYTES) + content


class Frames:
    """Cuts a stream into its messages."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        unread, messages = self._unread, []
        unread += data
        while len(unread) >= (end := LENGTH_BYTES + int.from_bytes(unread[:LENGTH_BYTES])):
            messages.append(pickle.loads(unread[LENGTH_BYTES:end]))
            del unread[:end]
        return messages


def portable(error: Exception) -> Exception:
    """The error as the other process gets it. The traceback of an unexpected one is logged here."""
    if isinstance(error, OodguardError):
        return error
    logger.error("unexpected error", exc_info=error)
    return RuntimeError(repr(error))


class Link(asyncio.Protocol):
    """Each end calls the other's handlers by name. A closed link raises ConnectionError."""

    def __init__(self) -> None:
        self.handlers: Handlers = {}
        self.closed = asyncio.Event()
        self._frames, self._numbers = Frames(), itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    async def connect(self, end: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=end)

    async def call(self, name: str, *arguments: object) -> Any:
        if self.closed.is_set():
            raise ConnectionError("The other process has ended.")
        number = next(self._numbers)
        self._waiting[number] = answer = asyncio.get_running_loop().create_future()
        try:
            self._send(number, name, arguments)
            return await answer
        finally:
            del self._waiting[number]

    def data_received(self, data: bytes) -> None:
        for number, name, content in self._frames.feed(data):
            if name:
                self._answering.add(
                    task := asyncio.create_task(self._answer(number, name, content))
                )
                task.add_done_callback(self._answering.discard)
            elif (answer := self._waiting.get(number)) and not answer.done():
                failed = isinstance(content, Exception)
                (answer.set_exception if failed else answer.set_result)(content)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(ConnectionError("The other process has ended."))

    async def _answer(self, number: int, name: str, arguments: tuple[object, ...]) -> None:
        try:
            self._send(number, None, await self.handlers[name](*arguments))
        except Exception as error:
            self._send(number, None, portable(error))

    def _send(self, *message: object) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(message))
