"""Plain requests for thumbnails, answered a group at a time.

For these, a task and the application's layers cost more than the image does. Whatever is unusual,
and every error, goes to the application, which finds the request as it arrived.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from starlette.datastructures import Headers

from oodguard.errors import OodguardError
from oodguard.guard import Verdict
from oodguard.images import THUMBNAIL_BYTES, Thumbnail, is_thumbnail
from oodguard.options import DEFAULT_TOP_K
from oodguard.server.connections import Connection
from oodguard.server.protocol.hosts import AllowedHosts
from oodguard.server.protocol.middleware import header, identify, record
from oodguard.server.protocol.uploads import NamedFile, is_plain_and_whole
from oodguard.server.routes.predict import PREDICT_PATH, messages_of
from oodguard.server.serving.predictor import Predictor

LARGEST_GROUP = 16


class _Request(NamedTuple):
    cycle: Any
    """uvicorn's RequestResponseCycle."""
    pass_on: Callable[[], None]
    arrived_at: float


class _OneWrite:
    """Stands in for a transport. uvicorn writes a head and its body apart, in two packets."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head, self.close = transport, b"", transport.close

    def write(self, data: bytes) -> None:
        if self._head:
            self._transport.write(self._head + data)
        else:
            self._head = data


class Groups:
    """A group is what arrives in one turn of the loop, so no request waits for another."""

    def __init__(self, predictor: Predictor, hosts: AllowedHosts) -> None:
        self._predictor, self._hosts = predictor, hosts
        self._arrived: list[_Request] = []
        self._answering: set[asyncio.Task[None]] = set()

    def connection_class(self) -> type[Connection]:
        settings, take = self._predictor.settings, self._take
        if settings.cors_origins or settings.root_path == PREDICT_PATH:
            return Connection

        class Grouping(Connection):
            def _start_asgi_task(self, cycle: Any, app: Any) -> None:
                scope = cycle.scope
                is_predict = scope["path"] == PREDICT_PATH and scope["method"] == "POST"
                if is_predict and not scope["query_string"]:
                    take(cycle, partial(super()._start_asgi_task, cycle, app))
                else:
                    super()._start_asgi_task(cycle, app)

        return Grouping

    def _take(self, cycle: Any, pass_on: Callable[[], None]) -> None:
        if not self._arrived:
            asyncio.get_running_loop().call_soon(self._sort)
        self._arrived.append(_Request(cycle, pass_on, time.perf_counter()))

    def _sort(self) -> None:
        arrived, self._arrived = self._arrived, []
        plain = []
        for request in arrived:
            if image := self._image_of(request.cycle):
                plain.append((request, NamedFile("", image)))
            else:
                request.pass_on()
        for at in range(0, len(plain), LARGEST_GROUP):
            self._answering.add(
                task := asyncio.create_task(self._answer(plain[at:][:LARGEST_GROUP]))
            )
            task.add_done_callback(self._answering.discard)

    def _image_of(self, cycle: Any) -> Thumbnail | None:
        scope, access = cycle.scope, self._predictor.access
        # Writing to a client that does not read would hold up the rest of its group.
        if len(cycle.body) > THUMBNAIL_BYTES or cycle.disconnected or cycle.flow.write_paused:
            return None
        try:
            self._hosts.check(header(scope, b"host"))
            if access.needs_key:
                access.check_key(Headers(scope=scope))
        except OodguardError:
            return None
        is_wanted = is_plain_and_whole(scope) and is_thumbnail(body := bytes(cycle.body))
        return Thumbnail(body) if is_wanted else None

    async def _answer(self, group: list[tuple[_Request, NamedFile]]) -> None:
        predictor, files = self._predictor, [file for _, file in group]
        outcomes: list[Any] = [None] * len(group)
        with suppress(Exception), predictor.uploads.account() as take:
            take(sum(len(file.content) for file in files))
            outcomes = await predictor.predict(files, DEFAULT_TOP_K)
        answers = []
        for ((cycle, pass_on, arrived_at), _), outcome in zip(group, outcomes, strict=True):
            if isinstance(outcome, Verdict):
                scope = cycle.scope
                answers.append((cycle, messages_of(outcome, identify(scope))))
                scope["state"]["rejected"] = outcome.rejected
                record(
                    predictor.metrics, scope, PREDICT_PATH, 200, time.perf_counter() - arrived_at
                )
            else:
                pass_on()
        for cycle, messages in answers:
            cycle.transport = _OneWrite(cycle.transport)
            for message in messages:
                await cycle.send(message)
