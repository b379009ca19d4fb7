"""The server process: load, warm up, listen, and drain on SIGTERM."""

import gc
import signal
import socket

import uvicorn

from oodguard.errors import UsageError
from oodguard.server.app import create_app
from oodguard.server.logs import configure_logs, log
from oodguard.server.service import Service
from oodguard.server.settings import Settings
from oodguard.server.token import TOKEN_FILE

DRAIN_SECONDS = 25
# Longer than the idle time of common load balancers, which would else reuse a closing socket.
KEEP_ALIVE_SECONDS = 75


def run(settings: Settings) -> None:
    configure_logs(settings.log_level)
    service = Service(settings)
    server = uvicorn.Server(
        uvicorn.Config(
            create_app(service),
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
    )
    # uvicorn passes the signal on once it has drained; with its own handler there, we exit with 0.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, server.handle_exit)
    listener = _listen(settings.host, settings.port)
    _announce(service, listener)
    gc.freeze()  # keep the start-up objects out of every later collection
    server.run([listener])
    log("stopped")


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
    settings, engine = service.settings, service.guard.engine
    log(
        "ready",
        url=f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}",
        model=service.guard.manifest.name,
        device=engine.device,
        device_note=engine.device_note,
        threshold=service.threshold.current.calibration.threshold,
        revision=service.threshold.current.number,
        token_file=None if settings.admin_token else str(settings.state_folder / TOKEN_FILE),
    )
