"""How throughput grows with cores and workers, over HTTP on loopback.

    python -m benchmarks.speed.workers BUNDLE PHOTOS [--device cuda]

On a CPU, the server gets 1, 2, 4 and so on of the cores, and picks its workers. On CUDA it has all
the cores, and 1, 2, 4 and so on workers. Both end with all cores and the server's own choice, and
compare with one process on all cores. The load generator runs on any core.
"""

import argparse
import json
import math
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks.speed.client import closed_loop, open_loop, request
from benchmarks.speed.figures import note, number, percentile, poisson_arrivals, table
from benchmarks.speed.processes import Server, serve_oodguard
from oodguard.folders import find_images
from oodguard.runtime.machine import usable_cores

PHOTOS = 400
CONNECTIONS_A_CORE, MOST_CONNECTIONS = 32, 256
CORES_A_CLIENT = 4
LOAD_SHARE = 0.7


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Processes that start in this block keep to so many cores."""
    allowed = os.sched_getaffinity(0)
    if count < usable_cores():
        os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def ready_line(server: Server) -> dict[str, object]:
    with (server.folder / "log").open() as log:
        return dict(json.loads(next(line for line in log if '"message": "ready"' in line)))


def batch_counts(port: int) -> tuple[float, float]:
    """The images scored so far, and the batches that they ran in."""
    [text] = closed_loop(port, [request(b"", route="GET /metrics")], 1, 0).answers
    values = dict(line.rsplit(" ", 1) for line in text.decode().splitlines())
    return float(values["oodguard_batch_size_sum"]), float(values["oodguard_batch_size_count"])


def measure(
    arguments: argparse.Namespace, requests: Sequence[bytes], cores: int, workers: str
) -> dict[str, object]:
    with on_cores(cores):
        server = serve_oodguard(
            arguments.bundle,
            requests[0],
            OODGUARD_DEVICE=arguments.device,
            OODGUARD_WORKERS=workers,
        )
    connections = arguments.connections or min(CONNECTIONS_A_CORE * cores, MOST_CONNECTIONS)
    clients, seconds = math.ceil(cores / CORES_A_CLIENT), arguments.seconds
    with closing(server), server.awake() as port:
        closed_loop(port, requests, connections, seconds / 3, clients)
        counts, before = batch_counts(port), server.cpu_seconds()
        full = closed_loop(port, requests, connections, seconds, clients)
        main, *others = (b - a for a, b in zip(before, server.cpu_seconds(), strict=True))
        images, batches = (b - a for a, b in zip(counts, batch_counts(port), strict=True))
        arrivals = poisson_arrivals(LOAD_SHARE * full.with_verdicts().rate, seconds / 2, seed=0)
        paced = open_loop(port, requests, arrivals, clients).with_verdicts().milliseconds
        ready = ready_line(server)
        return {
            "Cores": cores,
            "Workers": f"{ready['workers']}{' (auto)' if workers == 'auto' else ''}",
            "Device": ready["device"],
            "Requests a second": number(full.rate),
            "Mean batch": number(images / batches),
            "Cores busy": number((main + sum(others)) / full.seconds),
            "CPU ms a request, main process": number(1000 * main / images),
            "CPU ms a request, workers": number(1000 * sum(others) / images),
            "Median ms at 70%": number(percentile(paced, 50)),
            "p99 ms at 70%": number(percentile(paced, 99)),
            "MB": number(server.proportional_mb()),
            "Seconds to start": number(server.start_seconds),
        }


def trials(device: str, workers: Sequence[str] | None) -> list[tuple[int, str]]:
    cores = usable_cores()
    fewer = [2**power for power in range(cores.bit_length()) if 2**power < cores]
    if workers:
        return [(cores, each) for each in workers]
    if device == "cuda":
        return [*((cores, str(count)) for count in fewer), (cores, "auto")]
    return [*((count, "auto") for count in fewer), (cores, "1"), (cores, "auto")]


def folder_or_name(text: str) -> Path:
    """The server starts in another folder."""
    return path.resolve() if (path := Path(text)).is_dir() else path


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", type=folder_or_name, help="a folder, or a shipped bundle's name")
    parser.add_argument("photos", type=Path, help="a folder of images")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--workers", nargs="+", metavar="N", help="only these, on all cores")
    parser.add_argument("--connections", type=int, help="kept busy at full load")
    parser.add_argument("--seconds", type=float, default=3, help="of full load, for each row")
    arguments = parser.parse_args()

    if not (paths := find_images(arguments.photos)):
        raise SystemExit(f"{arguments.photos} has no images.")
    chosen = random.Random(0).sample(paths, min(PHOTOS, len(paths)))
    requests, rows, failed = [request(path.read_bytes()) for path in chosen], [], False
    for cores, workers in trials(arguments.device, arguments.workers):
        try:
            rows.append(measure(arguments, requests, cores, workers))
            note(", ".join(f"{name}: {value}" for name, value in rows[-1].items()))
        except Exception as error:  # The other rows are still worth having.
            note(
                "\n".join([f"{workers} workers failed: {error}", *getattr(error, "__notes__", [])])
            )
            failed = True
    print(table(rows))
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
