"""A load generator for loopback, light enough to share the cores with the server.

Requests are built beforehand and answers are checked afterwards. Every request is waited for, so
that a short run does not lose the batches that a slow server has in hand at its end.
"""

import json
import pickle
import selectors
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from time import perf_counter

from httptools import HttpResponseParser

LOOPBACK = "127.0.0.1"
PATIENCE_SECONDS = 180
MOST_CONNECTIONS = 512
VERDICT_FIELDS = {"label": str, "predictions": list, "ood_score": float, "rejected": bool}


class LoadError(Exception):
    """A request failed, so the run's figures mean nothing."""


@dataclass
class Run:
    seconds: float = 0
    milliseconds: list[float] = field(default_factory=list)
    answers: list[bytes] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return len(self.answers) / self.seconds

    def with_verdicts(self) -> Run:
        """Raise unless every answer is a verdict."""
        for answer in self.answers:
            verdict = json.loads(answer)
            typed = (isinstance(verdict.get(name), kind) for name, kind in VERDICT_FIELDS.items())
            if not (all(typed) and verdict["predictions"]):
                raise LoadError(f"This is not a verdict: {answer[:300]!r}")
        return self


def request(
    body: bytes,
    content_type: str = "application/octet-stream",
    route: str = "POST /predict",
    headers: Mapping[str, str] | None = None,
) -> bytes:
    fields = {"Host": LOOPBACK, "Content-Type": content_type, "Content-Length": len(body)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in {**fields, **(headers or {})}.items())
    return f"{route} HTTP/1.1\r\n{lines}\r\n".encode() + body


def closed_loop(
    port: int, requests: Sequence[bytes], connections: int, seconds: float, processes: int = 1
) -> Run:
    """Each connection sends a request, and another on each answer until the time is up."""
    if (processes := min(processes, connections)) > 1:
        shares = [len(range(at, connections, processes)) for at in range(processes)]
        return _in_processes("closed_loop", [(port, requests, each, seconds) for each in shares])
    upcoming = cycle(requests)
    with closing(_Pool(port, selectors.DefaultSelector())) as pool:
        started = perf_counter()
        for _ in range(connections):
            pool.send(next(upcoming), perf_counter())
        while pool.busy:
            for _ in range(pool.advance()):
                if (now := perf_counter()) < started + seconds:
                    pool.send(next(upcoming), now)
        pool.run.seconds = perf_counter() - started
        return pool.run


def open_loop(
    port: int, requests: Sequence[bytes], arrivals: Sequence[float], processes: int = 1
) -> Run:
    """Send on schedule whatever the server does, and count latency from the scheduled time."""
    if processes > 1:
        most = MOST_CONNECTIONS // processes
        shares = [(port, requests, arrivals[at::processes], most) for at in range(processes)]
        return _in_processes("_on_schedule", shares)
    return _on_schedule(port, requests, arrivals, MOST_CONNECTIONS)


def _on_schedule(port: int, requests: Sequence[bytes], arrivals: Sequence[float], most: int) -> Run:
    upcoming = cycle(requests)
    # epoll rounds its timeout up to a millisecond, which would make every arrival late.
    with closing(_Pool(port, selectors.SelectSelector())) as pool:
        started = perf_counter()
        due = deque(started + arrival for arrival in arrivals)
        while due or pool.busy:
            if not due or pool.busy == most:
                pool.advance()
            elif (wait := due[0] - perf_counter()) > 0:
                pool.advance(wait)
            else:
                pool.send(next(upcoming), due.popleft())
        pool.run.seconds = perf_counter() - started
        return pool.run


def _in_processes(function: str, calls: Sequence[tuple[object, ...]]) -> Run:
    """Start the calls at one moment in fresh interpreters, which are safe beside CUDA."""
    command, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
    root = Path(__file__).parents[2]
    with ExitStack() as stack:
        pipes = []
        for _ in calls:
            child = subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=root)
            stack.callback(stack.enter_context(child).kill)
            assert child.stdin
            assert child.stdout
            pipes.append((child.stdin, child.stdout))
        for (to, back), arguments in zip(pipes, calls, strict=True):
            pickle.dump((function, arguments), to)
            to.flush()
            back.read(1)
        for to, _ in pipes:
            to.close()
        results = [pickle.load(back) for _, back in pipes]
    whole = Run()
    for result in results:
        if isinstance(result, str):
            raise LoadError(result)
        whole.seconds = max(whole.seconds, result["seconds"])
        whole.milliseconds += result["milliseconds"]
        whole.answers += result["answers"]
    return whole


def _run_one_call() -> None:
    """Say when the call has arrived, and make it when standard input closes."""
    function, arguments = pickle.load(sys.stdin.buffer)
    print(end=".", flush=True)
    sys.stdin.buffer.read()
    try:
        pickle.dump(vars(globals()[function](*arguments)), sys.stdout.buffer)
    except (LoadError, OSError) as error:
        pickle.dump(str(error), sys.stdout.buffer)


class _Connection:
    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection((LOOPBACK, port), PATIENCE_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setblocking(False)
        self.parser = HttpResponseParser(self)  # type: ignore[arg-type,unused-ignore]
        self.begin(b"", 0)

    def begin(self, message: bytes, due: float) -> None:
        self.unsent, self.due, self.answer, self.answered = memoryview(message), due, b"", False

    def on_body(self, part: bytes) -> None:
        self.answer += part

    def on_message_complete(self) -> None:
        self.answered = True


class _Pool:
    """Keep-alive connections, opened as they are needed."""

    def __init__(self, port: int, selector: selectors.BaseSelector) -> None:
        self.port, self.selector, self.run, self.busy = port, selector, Run(), 0
        self.idle: list[_Connection] = []

    def send(self, message: bytes, due: float) -> None:
        if self.idle:
            connection = self.idle.pop()
        else:
            connection = _Connection(self.port)
            self.selector.register(connection.socket, selectors.EVENT_READ, connection)
        connection.begin(message, due)
        self.busy += 1
        self._write(connection)

    def advance(self, seconds: float | None = None) -> int:
        """Move what bytes can be moved, and return how many answers that completed."""
        events, before = self.selector.select(seconds or PATIENCE_SECONDS), self.busy
        if not events and seconds is None:
            raise LoadError(f"No answer came in {PATIENCE_SECONDS} s.")
        for key, ready in events:
            if ready & selectors.EVENT_READ:
                self._read(key.data)
            else:
                self._write(key.data)
        return before - self.busy

    def close(self) -> None:
        for key in self.selector.get_map().values():
            key.data.socket.close()
        self.selector.close()

    def _write(self, connection: _Connection) -> None:
        connection.unsent = connection.unsent[connection.socket.send(connection.unsent) :]
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if connection.unsent else 0)
        self.selector.modify(connection.socket, events, connection)

    def _read(self, connection: _Connection) -> None:
        received = connection.socket.recv(65_536)
        if not received:
            if not connection.answered:
                raise LoadError("The server closed a connection without answering.")
            self.idle.remove(connection)
            self.selector.unregister(connection.socket)
            connection.socket.close()
            return
        connection.parser.feed_data(received)
        if not connection.answered:
            return
        if (status := connection.parser.get_status_code()) != 200:
            raise LoadError(f"The server answered {status}: {connection.answer[:300]!r}")
        self.run.milliseconds.append(1000 * (perf_counter() - connection.due))
        self.run.answers.append(connection.answer)
        self.idle.append(connection)
        self.busy -= 1


if __name__ == "__main__":
    _run_one_call()
