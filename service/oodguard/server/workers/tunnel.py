"""A worker's other requests, answered by the coordinator's application.

The ASGI calls cross the link one by one, so a body is read only as the route asks for it.
"""

import itertools
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oodguard.server.workers.link import Link

DISCONNECT = {"type": "http.disconnect"}


class Tunnel:
    """The worker's end. `receive` and `send` are handlers of its link."""

    def __init__(self, link: Link) -> None:
        self._link, self._numbers = link, itertools.count()
        self._open: dict[int, tuple[Receive, Send]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._open[number := next(self._numbers)] = receive, send
        try:
            await self._link.call("request", number, scope)
        finally:
            del self._open[number]

    async def receive(self, number: int) -> Message:
        return await self._open[number][0]() if number in self._open else DISCONNECT

    async def send(self, number: int, message: Message) -> None:
        if number in self._open:
            await self._open[number][1](message)


async def answer_request(app: ASGIApp, link: Link, number: int, scope: Scope) -> None:
    """The coordinator's end. To a route, a worker that has died is a client that has left."""

    async def receive() -> Message:
        message: Message = DISCONNECT
        with suppress(ConnectionError):
            message = await link.call("receive", number)
        return message

    async def send(message: Message) -> None:
        with suppress(ConnectionError):
            await link.call("send", number, message)

    await app(scope, receive, send)
