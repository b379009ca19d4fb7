"""One worker, as the coordinator holds it."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

from prometheus_client import Metric

from oodguard.server.workers.link import Link
from oodguard.server.workers.memory import Ledger, PixelReader, new_memory
from oodguard.server.workers.scoring import Scoring

REPORT_SECONDS = 1
POLL_SECONDS = 0.01


class WorkerProcess:
    """A fresh interpreter: a fork would inherit the engine's threads and CUDA in a broken state.

    Make it on the main thread, since the kernel kills it when the thread that made it ends.
    """

    def __init__(self, ledger: Ledger, scoring: Scoring) -> None:
        self.link, self.is_ready = Link(), False
        self.metrics: list[Metric] = []
        self.missed_reports = 0
        with ExitStack() as theirs, ExitStack() as ours:
            ends, passed = [], []
            for _ in range(3):
                near, far = socket.socketpair()
                ends.append(ours.enter_context(near))
                passed.append(theirs.enter_context(far).fileno())
            pixels = PixelReader(memory := new_memory())
            ours.callback(pixels.close)
            passed += [memory, ledger.descriptor]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, *map(str, passed)],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                env=_environment(),
            )
            ours.pop_all()
        self.pid = self._process.pid
        self._calls, channel, self._inbox = ends
        self._inbox.setblocking(False)
        scoring.add(channel, pixels)

    async def connect(self) -> None:
        await self.link.connect(self._calls)

    def hand_over(self, connection: socket.socket) -> bool:
        """False if it is stopping, dead, or has hundreds still to take."""
        try:
            socket.send_fds(self._inbox, [b"."], [connection.fileno()])
        except OSError:
            return False
        return True

    async def refresh_metrics(self) -> bool:
        """Whether it answered in time. If not, its last report stands."""
        with suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(REPORT_SECONDS):
                self.metrics = await self.link.call("metrics")
                return True
        return False

    def terminate(self) -> None:
        self._process.terminate()

    async def reap(self) -> int:
        """Kill it if it still runs, and return its status."""
        self.is_ready = False
        self._process.kill()
        while (status := self._process.poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        self._inbox.close()
        return status


def _environment() -> dict[str, str]:
    """It imports what this process does, and numpy starts no thread for each core in it."""
    path = os.pathsep.join(filter(None, sys.path))
    return {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
