"""The main process, when there are workers. It owns the port, the model and the state."""

import asyncio
import socket
from collections.abc import Callable
from functools import partial

from starlette.types import ASGIApp

from oodguard.server.connections import HttpServer
from oodguard.server.service import Service
from oodguard.server.workers.pool import Pool

ACCEPTS_A_TURN = 64
RETRY_SECONDS = 0.1


class _Acceptor:
    """uvicorn closes it, and waits for it, as it would its own listening socket."""

    def __init__(self, listener: socket.socket, pool: Pool, fallback: HttpServer) -> None:
        self._listener, self._pool, self._fallback = listener, pool, fallback
        self._loop, self._is_closed = asyncio.get_running_loop(), False
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._resume()

    def close(self) -> None:
        self._is_closed = True
        self._loop.remove_reader(self._listener)

    async def wait_closed(self) -> None:
        await self._pool.drained()

    def _resume(self) -> None:
        if not self._is_closed:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        for _ in range(ACCEPTS_A_TURN):
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError, ConnectionError:
                return
            except OSError:  # out of descriptors or memory
                self._loop.remove_reader(self._listener)
                self._loop.call_later(RETRY_SECONDS, self._resume)
                return
            if self._pool.hand_over(connection):
                connection.close()
            else:  # This process has the whole application, so it can stand in.
                self._fallback.adopt(connection)


class Coordinator(HttpServer):
    """`open_port` is called with the number of workers that started."""

    def __init__(
        self, app: ASGIApp, service: Service, workers: int, open_port: Callable[[int], None]
    ) -> None:
        super().__init__(app, service)
        self._pool_at = partial(Pool, app, service, workers)
        self._open_port = open_port

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        [self._listener] = sockets or []
        self._pool = self._pool_at(self._listener.getsockname()[0])
        try:
            await self._pool.start()
            if not self.should_exit:
                self._open_port(self._pool.ready_count())
                await super().serve(sockets)
        finally:
            await self._pool.close()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self.servers.append(_Acceptor(self._listener, self._pool, self))  # type: ignore[arg-type]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._pool.drain()  # They linger for as long as this process does.
        await super().shutdown(sockets)
