"""The server process: load, warm up, listen, and drain on SIGTERM."""

import gc
import logging
import signal
import socket
import sys
import time
from contextlib import suppress
from types import FrameType
from typing import Any

import uvicorn

from oodguard.errors import UsageError
from oodguard.server.app import create_app
from oodguard.server.monitoring.logs import configure_logs, log
from oodguard.server.service import Service
from oodguard.server.serving.periodic import running
from oodguard.server.settings import Settings
from oodguard.server.state.token import TOKEN_FILE

DRAIN_SECONDS = 25
TICKS_A_SECOND = 10
OPEN_FILES = 65_536


def run(settings: Settings) -> None:
    configure_logs(settings.log_level)
    service = Service(settings)
    server = _Server(service)
    # uvicorn passes the signal on once it has drained; with its own handler there, we exit with 0.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, server.handle_exit)
    _allow_many_connections()
    listener = _listen(settings.host, settings.port)
    _announce(service, listener)
    gc.freeze()  # keep the start-up objects out of every later collection
    with running(service.tasks):
        server.run([listener])
    log("stopped")


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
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


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error


def _announce(service: Service, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if not service.deployment.ready:
        log("waiting for the state store", logging.WARNING, url=url)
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
