"""uvicorn, with limits on what a client can hold."""

import asyncio
import gc
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import uvicorn
from PIL import Image
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from oodguard.server.protocol.uploads import ARRIVED
from oodguard.server.serving.predictor import Predictor

DRAIN_SECONDS = 25
TICKS_A_SECOND = 10
OPEN_FILES = 65_536
MAX_HEAD_BYTES = 65_536
# malloc returns blocks of over 32 MB to the system, and keeps smaller ones for each thread.
PILLOW_BLOCK_BYTES = 64 << 20


class Connection(HttpToolsProtocol):
    """uvicorn sets no limit on a request's URL, headers or trailers, and holds them in memory."""

    _unparsed = 0

    def data_received(self, data: bytes | memoryview) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's URL and headers are too long.")

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed = 0
        self.scope[ARRIVED] = True  # type: ignore[literal-required]
        super().on_message_complete()


class HttpServer(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, service: Predictor, connection: type[Connection] = Connection
    ) -> None:
        config = uvicorn.Config(
            app,
            http=connection,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,  # Nothing reads the client's address or the scheme.
            ws="none",
            timeout_keep_alive=service.settings.idle_seconds,
            timeout_lame_duck=service.settings.linger_seconds,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        super().__init__(config)
        self._service, self._connection = service, connection
        self._waiting_since: dict[tuple[Any, Any, int], float] = {}

    def prepare_process(self) -> None:
        # uvicorn passes the signal on once it has drained; with its handler there, we exit with 0.
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, self.handle_exit)
        Image.core.set_block_size(PILLOW_BLOCK_BYTES)  # type: ignore[attr-defined]
        _allow_many_connections()
        gc.freeze()  # keep the start-up objects out of every later collection

    def adopt(self, connection: socket.socket) -> None:
        """Serve a connection that was accepted elsewhere."""
        protocol = partial(self._connection, self.config, self.server_state, self.lifespan.state)

        async def connect() -> None:
            with suppress(OSError):  # The client has left already.
                await asyncio.get_running_loop().connect_accepted_socket(protocol, connection)

        self.server_state.tasks.add(task := asyncio.create_task(connect()))
        task.add_done_callback(self.server_state.tasks.discard)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.stopping = True
        super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_A_SECOND == 0:
            self._drop_stalled_clients()
        return await super().on_tick(counter)

    def _drop_stalled_clients(self) -> None:
        """uvicorn waits for ever on a client that never ends its headers, or never reads."""
        now, earlier = time.monotonic(), self._waiting_since
        connections: set[Any] = self.server_state.connections
        waiting = [
            (each, each.cycle, each.transport.get_write_buffer_size())
            for each in connections
            if each.cycle is None or each.cycle.response_complete or each.flow.write_paused
        ]
        self._waiting_since = {key: earlier.get(key, now) for key in waiting}
        for (connection, *_), since in self._waiting_since.items():
            if now - since > self.config.timeout_keep_alive:
                connection.transport.abort()


def _allow_many_connections() -> None:
    """Under the usual limit of 1,024 files, a thousand idle clients would shut out all others."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
