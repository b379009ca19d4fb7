"""Keeps the workers running, and deals connections out to them."""

import asyncio
import logging
import math
import socket
from collections import deque
from contextlib import suppress
from functools import partial

from prometheus_client import Metric
from starlette.types import ASGIApp

from oodguard.runtime.machine import usable_cores
from oodguard.server.monitoring.logs import log
from oodguard.server.monitoring.totals import Totals
from oodguard.server.service import Service
from oodguard.server.workers.memory import Ledger
from oodguard.server.workers.predictor import Model
from oodguard.server.workers.process import REPORT_SECONDS, WorkerProcess
from oodguard.server.workers.scoring import Scoring
from oodguard.server.workers.tunnel import answer_request
from oodguard.server.workers.worker import Briefing

# Counted, not timed: a machine that wakes from sleep must not find all its workers late.
MOST_MISSED_REPORTS = 30
LONGEST_RETRY_SECONDS = 30
FEWEST_DECODERS = 4
# A GPU stands idle whenever the threads that feed it wait for a core.
NICENESS_BESIDE_GPU = 5


class Pool:
    def __init__(self, app: ASGIApp, service: Service, count: int, bound_address: str) -> None:
        self._app, self._service, self._bound_address = app, service, bound_address
        self._count, self._scoring = count, Scoring(service)
        self._ledger = Ledger.for_workers(count)
        self._ledger.join(0, service)
        self._workers: deque[WorkerProcess] = deque()
        self._keepers: list[asyncio.Task[None]] = []
        self._tried = {number: asyncio.Event() for number in range(1, count + 1)}
        self._stopping = asyncio.Event()
        self._counts_of_the_dead: list[Metric] = []
        metrics = service.metrics
        metrics.workers(self.ready_count)
        metrics.of_workers = self._metrics

    def ready_count(self) -> int:
        return sum(worker.is_ready for worker in self._workers)

    async def start(self) -> None:
        """Return once each worker is ready, or has failed."""
        self._keepers = [asyncio.create_task(self._keep(number)) for number in self._tried]
        for tried in self._tried.values():
            await tried.wait()

    def hand_over(self, connection: socket.socket) -> bool:
        """In turn: from a shared listening socket, one worker would take a whole burst."""
        for _ in range(len(self._workers)):
            self._workers.rotate()
            worker = self._workers[0]
            if worker.is_ready and not worker.missed_reports and worker.hand_over(connection):
                return True
        return False

    def drain(self) -> None:
        self._stopping.set()
        for worker in self._workers:
            worker.terminate()

    async def drained(self) -> None:
        await asyncio.wait(self._keepers)

    async def close(self) -> None:
        self._stopping.set()
        for worker in list(self._workers):
            await worker.reap()
        await self.drained()
        self._scoring.stop()

    async def _keep(self, number: int) -> None:
        failures = 0
        while not self._stopping.is_set():
            try:
                failures = 0 if await self._run_once(number) else failures + 1
            except OSError as error:
                log(f"A worker cannot be started: {error}.", logging.ERROR)
                failures += 1
            self._tried[number].set()
            if failures:
                with suppress(TimeoutError):
                    pause = min(2 ** (failures - 1), LONGEST_RETRY_SECONDS)
                    await asyncio.wait_for(self._stopping.wait(), pause)

    async def _run_once(self, number: int) -> bool:
        """Run one worker to its end, and say whether it ever got ready."""
        worker, was_ready = WorkerProcess(self._ledger, self._scoring), False

        async def ready() -> None:
            nonlocal was_ready
            worker.is_ready = was_ready = True
            self._tried[number].set()

        async def last_metrics(families: list[Metric]) -> None:
            worker.metrics = families

        worker.link.handlers = {
            "briefing": partial(self._briefing, number),
            "ready": ready,
            "model": self._model,
            "request": partial(answer_request, self._app, worker.link),
            "last metrics": last_metrics,
        }
        self._workers.append(worker)
        try:
            await worker.connect()
            await _watch(worker)
        finally:
            status = await worker.reap()
            self._workers.remove(worker)
            self._ledger.release(number)
            # A counter that fell would pass for a restart of the whole service.
            counts = [family for family in worker.metrics if family.type != "gauge"]
            self._counts_of_the_dead = Totals(self._counts_of_the_dead + counts).collect()
        if not self._service.stopping:
            self._service.metrics.worker_restarts.inc()
            log("A worker ended, and is replaced.", logging.ERROR, pid=worker.pid, status=status)
        return was_ready

    async def _briefing(self, number: int) -> Briefing:
        service, cores = self._service, usable_cores()
        # Enough for all cores between them, and for one batch request to use several.
        threads = min(cores, max(FEWEST_DECODERS, math.ceil(cores / self._count)))
        on_gpu = service.deployment.current.guard.engine.device == "cuda"
        niceness = NICENESS_BESIDE_GPU if on_gpu else 0
        return Briefing(
            number, service.settings, service.access, self._bound_address, threads, niceness
        )

    async def _model(self) -> Model:
        guard, started = self._service.served.guard, self._service.deployment.started
        live = guard.manifest
        return Model(
            guard.bundle.digest, live.name, live.classes, live.input, started.manifest.name
        )

    async def _metrics(self) -> list[Metric]:
        await asyncio.gather(*(each.refresh_metrics() for each in self._workers if each.is_ready))
        living = [family for worker in self._workers for family in worker.metrics]
        return self._counts_of_the_dead + living


async def _watch(worker: WorkerProcess) -> None:
    """Return when the worker has ended, or has stopped answering."""
    starting = 0
    while worker.missed_reports < MOST_MISSED_REPORTS and starting < 4 * MOST_MISSED_REPORTS:
        with suppress(TimeoutError):
            await asyncio.wait_for(worker.link.closed.wait(), REPORT_SECONDS)
            return
        if not worker.is_ready:
            starting += 1
            continue
        while worker.missed_reports < MOST_MISSED_REPORTS and not worker.link.closed.is_set():
            if await worker.refresh_metrics():
                worker.missed_reports = 0
                break
            worker.missed_reports += 1
