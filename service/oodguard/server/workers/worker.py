"""A worker's process. Its arguments are the descriptors that the coordinator passed to it."""

import asyncio
import ctypes
import os
import re
import signal
import socket
import sys
from typing import NamedTuple

import uvloop
from prometheus_client import Metric
from starlette.types import ASGIApp, Receive, Scope, Send

from oodguard.server.app import create_app
from oodguard.server.connections import HttpServer
from oodguard.server.groups import Groups
from oodguard.server.monitoring.logs import configure_logs
from oodguard.server.protocol.access import Access
from oodguard.server.protocol.hosts import AllowedHosts
from oodguard.server.settings import Settings
from oodguard.server.workers.link import Link
from oodguard.server.workers.memory import Ledger, PixelWriter
from oodguard.server.workers.predictor import ScoringClient, WorkerPredictor
from oodguard.server.workers.tunnel import Tunnel

PREDICTION_PATHS = r"/predict(/batch)?|/v2/models/[^/]+(/versions/[^/]+)?/infer"
PR_SET_PDEATHSIG = 1


class Briefing(NamedTuple):
    number: int
    settings: Settings
    access: Access
    bound_address: str
    threads: int
    niceness: int


class _Predictions:
    """Answers predictions here, and sends every other request to the coordinator."""

    def __init__(self, own: ASGIApp, tunnel: Tunnel, prefix: str) -> None:
        self._own, self._tunnel = own, tunnel
        self._paths = re.compile(f"({re.escape(prefix)})?({PREDICTION_PATHS})")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_own = scope["type"] != "http" or (
            scope["method"] == "POST" and self._paths.fullmatch(scope["path"])
        )
        await (self._own if is_own else self._tunnel)(scope, receive, send)


class _Inbox:
    """Takes the connections that the coordinator hands over, in place of a listening socket."""

    def __init__(self, end: socket.socket, server: HttpServer) -> None:
        self._end, self._server = end, server
        end.setblocking(False)
        asyncio.get_running_loop().add_reader(end, self._take)

    def _take(self) -> bool:
        try:
            mark, descriptors, _, _ = socket.recv_fds(self._end, 1, 1)
        except OSError:
            return False
        for descriptor in descriptors:
            self._server.adopt(socket.socket(fileno=descriptor))
        return bool(mark)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._end)
        self._end.shutdown(socket.SHUT_RD)  # The coordinator then turns to another worker.
        while self._take():
            pass

    async def wait_closed(self) -> None:
        pass


class _Server(HttpServer):
    link: Link
    inbox: socket.socket

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self.servers.append(_Inbox(self.inbox, self))  # type: ignore[arg-type]
        await self.link.call("ready")


async def _work(calls: int, channel: int, inbox: int, pixels: int, ledger: int) -> None:
    link, scoring = Link(), ScoringClient(PixelWriter(pixels))
    await link.connect(socket.socket(fileno=calls))
    await scoring.connect(socket.socket(fileno=channel))
    briefing: Briefing = await link.call("briefing")
    settings = briefing.settings
    configure_logs(settings.log_level)
    os.nice(briefing.niceness)
    predictor = WorkerPredictor(settings, briefing.access, link, scoring, briefing.threads)
    Ledger(ledger).join(briefing.number, predictor)

    async def metrics() -> list[Metric]:
        # Only the coordinator knows the model, so here its series is a blank.
        return [each for each in predictor.metrics.registry.collect() if each.type != "info"]

    tunnel = Tunnel(link)
    link.handlers = {"receive": tunnel.receive, "send": tunnel.send, "metrics": metrics}
    hosts = AllowedHosts(settings, briefing.bound_address)
    app = _Predictions(create_app(predictor, hosts), tunnel, settings.root_path)
    server = _Server(app, predictor, Groups(predictor, hosts).connection_class())
    server.link, server.inbox = link, socket.socket(fileno=inbox)
    server.prepare_process()
    await server.serve()
    await link.call("last metrics", await metrics())


def main() -> None:
    # If the coordinator has died already, the first call to it fails.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        uvloop.run(_work(*map(int, sys.argv[1:])))
    except ConnectionError:
        sys.exit(1)
