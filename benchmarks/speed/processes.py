"""Commands and servers as fresh processes, with their time and memory."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil  # type: ignore[import-untyped,unused-ignore]

from benchmarks.speed import ENVIRONMENT
from benchmarks.speed.client import LOOPBACK, PATIENCE_SECONDS, closed_loop

ROOT = Path(__file__).parents[2]
OODGUARD = (sys.executable, "-m", "oodguard")
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_mb: float
    output: str
    errors: str


def python_module(name: str) -> tuple[str, ...]:
    return (sys.executable, "-m", f"benchmarks.speed.{name}")


def run_timed(*command: object, **variables: str) -> Finished:
    """Run a command to its end, and stop the benchmark if it fails."""
    words, peak = list(map(str, command)), 0.0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        with subprocess.Popen(
            words, stdout=output, stderr=errors, cwd=ROOT, env=ENVIRONMENT | variables
        ) as process:
            # Sampled, since the peak that `wait4` gives is at least this process's own.
            while process.poll() is None:
                peak = max(peak, _peak_mb(process.pid))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_SECONDS)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(f"`{' '.join(words)}` failed:\n{errors.read()[-3000:]}")
        return Finished(seconds, peak, output.read(), errors.read())


def _peak_mb(pid: int) -> float:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


class Server:
    """A server's processes. They are stopped outside `awake`, as some poll while idle.

    `command` is given the port and a scratch folder. `start_seconds` runs to the first answer.
    """

    def __init__(
        self,
        command: Callable[[int, Path], Sequence[object]],
        first_request: bytes,
        variables: Mapping[str, str],
        is_whole: Callable[[Path], bool] = lambda _: True,
    ) -> None:
        self.port, self._scratch = free_port(), tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        started = time.perf_counter()
        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                list(map(str, command(self.port, self.folder))),
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env={**ENVIRONMENT, "TMPDIR": str(self.folder), **variables},
                process_group=0,
            )
        try:
            with self.awake():
                self._wait_until(lambda: self._answers(first_request))
                self.start_seconds = time.perf_counter() - started
                self._wait_until(lambda: is_whole(self.folder))
        except BaseException:
            self.close()
            raise

    @contextmanager
    def awake(self) -> Iterator[int]:
        """Yield the port."""
        self._signal(signal.SIGCONT)
        try:
            yield self.port
        except Exception as error:
            error.add_note(f"The server's log ends:\n{(self.folder / 'log').read_text()[-3000:]}")
            raise
        finally:
            self._signal(signal.SIGSTOP)

    def proportional_mb(self) -> float:
        """The tree's PSS as if it ran alone: other servers take no share of its libraries."""
        own, files = 0, defaultdict[str, int](int)
        for process in self._tree():
            for mapping in process.memory_maps():
                if mapping.path.startswith("/"):
                    own += mapping.anonymous
                    files[mapping.path] = max(files[mapping.path], mapping.rss - mapping.anonymous)
                else:
                    own += mapping.pss
        return (own + sum(files.values())) / 1e6

    def cpu_seconds(self) -> list[float]:
        """Of each process so far, the first one's first."""
        return [sum(process.cpu_times()[:2]) for process in self._tree()]

    def peak_mb(self) -> float:
        """The sum of each process's largest resident size."""
        return sum(_peak_mb(process.pid) for process in self._tree())

    def close(self) -> None:
        if self._process.returncode is None:
            for process in self._tree():
                with suppress(psutil.NoSuchProcess):
                    # That one removes the others' semaphores, then ends by itself.
                    if "resource_tracker" not in " ".join(process.cmdline()):
                        process.kill()
            self._signal(signal.SIGCONT)
            self._process.wait()
        else:
            self._signal(signal.SIGKILL)
        self._scratch.cleanup()

    def _tree(self) -> list[psutil.Process]:
        leader = psutil.Process(self._process.pid)
        return [leader, *leader.children(recursive=True)]

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _answers(self, request: bytes) -> bool:
        try:
            closed_loop(self.port, [request], connections=1, seconds=0).with_verdicts()
        except ConnectionRefusedError:
            return False
        return True

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("The server did not start.")
            time.sleep(POLL_SECONDS)


def serve_oodguard(bundle: Path, first_request: bytes, **variables: str) -> Server:
    """`oodguard serve` on the CPU at its defaults, but that it queues a burst as the peers do."""

    def command(port: int, folder: Path) -> Sequence[object]:
        place = (f"--host={LOOPBACK}", f"--port={port}", f"--state={folder / 'state'}")
        return (*OODGUARD, "serve", bundle, *place)

    roomy = {"OODGUARD_MAX_QUEUE": "1024", "OODGUARD_UPLOAD_BUDGET_MB": "4096"}
    return Server(command, first_request, {"OODGUARD_DEVICE": "cpu"} | roomy | variables)
