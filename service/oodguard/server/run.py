"""The server process: load, warm up, listen, and drain on SIGTERM."""

import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import uvicorn
from PIL import Image
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from oodguard.errors import UsageError
from oodguard.server.app import create_app
from oodguard.server.monitoring.logs import configure_logs, log
from oodguard.server.protocol.hosts import AllowedHosts
from oodguard.server.service import Service
from oodguard.server.serving.periodic import running
from oodguard.server.settings import Settings
from oodguard.server.state.token import TOKEN_FILE

DRAIN_SECONDS = 25
TICKS_A_SECOND = 10
OPEN_FILES = 65_536
BACKLOG = 2048
MAX_HEAD_BYTES = 65_536
# malloc returns blocks of over 32 MB to the system, and keeps smaller ones for each thread.
PILLOW_BLOCK_BYTES = 64 << 20


def run(settings: Settings) -> None:
    configure_logs(settings.log_level)
    # Bound first, so that a start on a taken port changes nothing; it listens once it is warm.
    with _explained(settings):
        listener = _bind(settings.host, settings.port)
    Image.core.set_block_size(PILLOW_BLOCK_BYTES)  # type: ignore[attr-defined]
    service = Service(settings)
    server = _Server(service, AllowedHosts(settings, listener.getsockname()[0]))
    # uvicorn passes the signal on once it has drained; with its own handler there, we exit with 0.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, server.handle_exit)
    _allow_many_connections()
    with _explained(settings):
        listener.listen(BACKLOG)
    _announce(service, listener)
    gc.freeze()  # keep the start-up objects out of every later collection
    with running(service.tasks):
        server.run([listener])
    log("stopped")


class _Protocol(HttpToolsProtocol):
    """uvicorn sets no limit on a request's URL, headers or trailers, and holds them in memory."""

    _unparsed = 0

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's URL and headers are too long.")

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed = 0
        super().on_message_complete()


class _Server(uvicorn.Server):
    def __init__(self, service: Service, hosts: AllowedHosts) -> None:
        config = uvicorn.Config(
            create_app(service, hosts),
            http=_Protocol,
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=service.settings.idle_seconds,
            timeout_lame_duck=service.settings.linger_seconds,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._waiting_since: dict[tuple[Any, Any, int], float] = {}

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


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    if sys.platform != "win32":  # There it would let two servers share a port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    if listener.family == socket.AF_INET6:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
    listener.bind((host, port))
    return listener


@contextmanager
def _explained(settings: Settings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from error


def _announce(service: Service, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if not service.deployment.ready:
        awaited = "the swapped-in model" if service.deployment.problem else "the state store"
        log(f"waiting for {awaited}", logging.WARNING, url=url)
        return
    settings, served = service.settings, service.served
    log(
        "ready",
        url=url,
        model=served.guard.manifest.name,
        device=served.guard.engine.device,
        variant=served.guard.variant,
        device_note=served.guard.engine.device_note,
        threshold=served.revision.calibration.threshold,
        revision=served.revision.number,
        token_file=None if settings.admin_token else str(settings.state_folder / TOKEN_FILE),
    )
