"""The server process: load, warm up, listen, and drain on SIGTERM."""

import logging
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from oodguard.errors import UsageError
from oodguard.server.app import create_app
from oodguard.server.connections import HttpServer
from oodguard.server.groups import Groups
from oodguard.server.monitoring.logs import configure_logs, log
from oodguard.server.protocol.hosts import AllowedHosts
from oodguard.server.service import Service
from oodguard.server.serving.periodic import running
from oodguard.server.settings import Settings
from oodguard.server.state.token import TOKEN_FILE
from oodguard.server.workers.count import worker_count

BACKLOG = 2048


def run(settings: Settings) -> None:
    configure_logs(settings.log_level)
    # Bound first, so that a start on a taken port changes nothing; it listens once it is warm.
    with _explained(settings):
        listener = _bind(settings.host, settings.port)
    service = Service(settings)
    hosts = AllowedHosts(settings, listener.getsockname()[0])
    app = create_app(service, hosts)

    def open_port(workers: int) -> None:
        with _explained(settings):
            listener.listen(BACKLOG)
        _announce(service, listener, workers)

    workers = worker_count(settings.workers, service.deployment.current.guard)
    if workers == 1:
        server = HttpServer(app, service, Groups(service, hosts).connection_class())
        server.prepare_process()
        service.metrics.workers(lambda: 1)
        open_port(1)
    else:
        # Imported late, since it needs uvloop, which Windows lacks.
        from oodguard.server.workers.coordinator import Coordinator

        server = Coordinator(app, service, workers, open_port)
        server.prepare_process()
    with running(service.tasks):
        server.run([listener])
    log("stopped")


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


def _announce(service: Service, listener: socket.socket, workers: int) -> None:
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
        workers=workers,
        threshold=served.revision.calibration.threshold,
        revision=served.revision.number,
        token_file=None if settings.admin_token else str(settings.state_folder / TOKEN_FILE),
    )
