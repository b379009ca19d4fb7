"""The fault runs at full size, against servers of their own on loopback.

    python -m benchmarks.faults --photos DIR [--only NAME ...]

The overload run sends DIR's photos to the shipped model, which huge-images serves too. The others
use the tests' tiny bundle, since they try the server and not the network.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from oodguard.folders import find_images
from tests.faults.fuzz import run_schemathesis, send_mutated_images
from tests.faults.kills import kill_while_recalibrating
from tests.faults.large import send_misshapen_bodies, send_uploads_then_huge_images
from tests.faults.overload import overload
from tests.faults.soak import soak
from tests.support.processes import Server
from tests.support.toy import FINITE_GRAPH, write_toy_bundle

KILLS, REQUESTS, MUTATIONS, EXAMPLES, OVERLOAD_SECONDS = 200, 100_000, 10_000, 50, 15
LARGE_BODY_BYTES = 250_000_000


def toy(folder: Path) -> Path:
    return Path(write_toy_bundle(folder / "toy", graph=FINITE_GRAPH))


@contextmanager
def serving(bundle: Path | str, folder: Path, *options: str) -> Iterator[Server]:
    server = Server(bundle, folder / "state", folder / "log", f"--models={folder}", *options)
    try:
        yield server
    finally:
        server.kill()


def counted(statuses: Counter[int]) -> str:
    return ", ".join(f"{count:,} × {status}" for status, count in sorted(statuses.items()))


def kills(folder: Path, _: Path) -> str:
    revisions = kill_while_recalibrating(toy(folder), folder / "state", KILLS)
    return f"{KILLS} SIGKILLs; revisions: {dict(revisions)}"


def five_times(folder: Path, photos: Path) -> str:
    images = [path.read_bytes() for path in find_images(photos)[:300]]
    with serving("clothing", folder) as server:
        result = overload(server, images, OVERLOAD_SECONDS)
    return (
        f"{counted(result.during)}; probes {counted(result.probes)}, the slowest in "
        f"{result.slowest_probe_seconds:.2f} s; {result.before_mb:.0f} MB before and "
        f"{result.peak_mb:.0f} at most; straight after, {counted(result.afterwards)}"
    )


def memory(folder: Path, _: Path) -> str:
    with serving(toy(folder), folder, "--review") as server:
        statuses, megabytes = soak(server, REQUESTS)
    return f"{counted(statuses)}; MB after each tenth: {[round(each, 1) for each in megabytes]}"


def mutations(folder: Path, _: Path) -> str:
    with serving(toy(folder), folder, "--review") as server:
        return counted(send_mutated_images(server, MUTATIONS))


def misshapen(folder: Path, _: Path) -> str:
    with serving(toy(folder), folder, "--review") as server:
        return str(send_misshapen_bodies(server, LARGE_BODY_BYTES))


def huge_images(folder: Path, _: Path) -> str:
    with serving("clothing", folder) as server:
        return str(send_uploads_then_huge_images(server, rounds=3))


def schemathesis(folder: Path, _: Path) -> str:
    with serving(toy(folder), folder, "--review") as server:
        result = run_schemathesis(server, folder, EXAMPLES, "examples,coverage,fuzzing")
    return f"exit status {result.returncode}\n{result.stdout}"


RUNS: dict[str, Callable[[Path, Path], str]] = {
    "kills": kills,
    "overload": five_times,
    "memory": memory,
    "mutations": mutations,
    "misshapen": misshapen,
    "huge-images": huge_images,
    "schemathesis": schemathesis,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {RUNS[name](Path(folder), arguments.photos)}", flush=True)


if __name__ == "__main__":
    main()
