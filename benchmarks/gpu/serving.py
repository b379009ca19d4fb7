"""oodguard and PyTorch servers in turn, over HTTP on loopback."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.gpu.timing import some_photos
from benchmarks.speed.client import LOOPBACK, closed_loop, request
from benchmarks.speed.figures import number, percentile, spread
from benchmarks.speed.peers.setup import READY_SUFFIX, SETUP_VARIABLE, TIMEOUT_SECONDS
from benchmarks.speed.processes import Server, serve_oodguard
from oodguard.runtime.machine import usable_cores

TARGET = 2
CORES_PER_CLIENT, CONNECTIONS_PER_CORE = 8, 24
PEER_BATCH = {"cuda": 128, "cpu": 8}
ONE_CLIENT_SECONDS = 0.5


def compare(given: argparse.Namespace) -> None:
    requests = [request(path.read_bytes()) for path in some_photos(given.photos, given.limit)]
    capacities, failures = {}, []
    for name, start in _servers(given, requests[0]):
        try:
            with closing(start()) as server:
                capacities[name] = _measure(name, server, requests, given)
        except Exception as error:  # The other servers' figures are still worth having.
            print(f"{name} failed: {error!r}", *getattr(error, "__notes__", ()), sep="\n")
            failures.append(name)
    if (ours := capacities.pop("oodguard", None)) and capacities:
        print(f"Ratio to the best peer: {ours / max(capacities.values()):.2f} (target {TARGET})")
    if failures:
        raise SystemExit(1)


def _servers(given: argparse.Namespace, first: bytes) -> Iterator[tuple[str, Callable[[], Server]]]:
    variables = {"OODGUARD_DEVICE": given.device}
    if given.workers:
        variables["OODGUARD_WORKERS"] = str(given.workers)
    yield "oodguard", lambda: serve_oodguard(given.bundle, first, **variables)
    if not all(map(find_spec, ("torch", "torchvision", "timm"))):
        print("No PyTorch peer, for lack of torch, torchvision or timm.")
        return
    decoders, batch = max(1, usable_cores() - 1), PEER_BATCH[given.device]
    setup = {"bundle": str(given.bundle), "device": given.device}
    told = {
        SETUP_VARIABLE: json.dumps({**setup, "decoders": decoders, "batch": batch}),
        "OMP_NUM_THREADS": "1" if given.device == "cuda" else str(usable_cores()),
        "OPENBLAS_NUM_THREADS": "1",
    }

    def peer(module: str, *options: object) -> Server:
        def command(port: int, _: Path) -> Sequence[object]:
            return (sys.executable, "-m", f"benchmarks.gpu.{module}", f"--port={port}", *options)

        return Server(command, first, told, lambda folder: any(folder.glob(f"*{READY_SUFFIX}")))

    own = (given.bundle, f"--device={given.device}", f"--front-ends={decoders}", f"--batch={batch}")
    yield "PyTorch on FastAPI", lambda: peer("peer", *own)
    if find_spec("mosec"):
        mosec = (f"--address={LOOPBACK}", f"--timeout={1000 * TIMEOUT_SECONDS}")
        yield "PyTorch on mosec", lambda: peer("peer_on_mosec", *mosec, "--log-level=warning")


def _measure(
    name: str, server: Server, requests: Sequence[bytes], given: argparse.Namespace
) -> float:
    """Print its figures, and return its requests a second."""
    cores = usable_cores()
    connections, clients = CONNECTIONS_PER_CORE * cores, math.ceil(cores / CORES_PER_CLIENT)
    with server.awake() as port:
        if name == "oodguard":
            [model] = closed_loop(port, [request(b"", route="GET /model")], 1, 0).answers
            name = f"oodguard, {json.loads(model)['variant']}"
        closed_loop(port, requests, connections, given.seconds / 2, clients)
        before = server.cpu_seconds()
        runs = [
            closed_loop(port, requests, connections, given.seconds, clients).with_verdicts()
            for _ in range(given.rounds)
        ]
        used = [now - then for now, then in zip(server.cpu_seconds(), before, strict=False)]
        alone = closed_loop(port, requests, 1, ONE_CLIENT_SECONDS).with_verdicts()
    rates, seconds = [run.rate for run in runs], sum(run.seconds for run in runs)
    print(
        f"{name}: {spread(rates)} requests a second; "
        f"{number(percentile(alone.milliseconds, 50))} ms for one client; "
        f"{sum(used) / seconds:.1f} cores in {len(used)} processes, "
        f"{max(used) / seconds:.1f} in the busiest; started in {server.start_seconds:.0f} s"
    )
    return median(rates)
