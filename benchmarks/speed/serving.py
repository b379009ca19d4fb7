"""oodguard, mosec and LitServe in turn, over HTTP on loopback, beside the limit with no HTTP.

    python -m benchmarks.speed.serving DATA WORK [--case fast 12mp] [--plot speed.svg]

Form A is timm and pytorch-ood in PyTorch, B is the bundle's own graph behind Pillow, and B-draft
decodes JPEGs at reduced scale. Without --case, the cases that WORK has no result for are run.
Delete WORK/results to measure again, WORK/settings.json to search again, WORK/bundles to refit.
--prepare does what needs no idle machine: it fits the bundles, and fits and compiles the peers.
"""

import argparse
import io
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from time import perf_counter

from PIL import Image

from benchmarks.speed import inputs
from benchmarks.speed.cases import CASES, LOAD_SHARE, Case
from benchmarks.speed.client import closed_loop, open_loop, request
from benchmarks.speed.figures import note, poisson_arrivals
from benchmarks.speed.limit import Limit
from benchmarks.speed.peers.setup import describe_processor
from benchmarks.speed.processes import Server, serve_oodguard
from benchmarks.speed.report import report
from benchmarks.speed.results import OURS, Arrivals, CaseResult, ServerResult
from benchmarks.speed.tuning import FRAMEWORKS, Peer, fitted_torch_model, tuned
from oodguard.bundle import Bundle
from oodguard.images import decode
from oodguard.runtime.machine import usable_cores

ONE_CLIENT_SHARE = 0.4  # Of --seconds.


class Contest:
    """One case's servers, each started once and woken in turn."""

    def __init__(self, case: Case, photos: Sequence[bytes], seconds: float, rounds: int) -> None:
        self.case, self.seconds, self.rounds = case, seconds, rounds
        self.requests = [request(photo) for photo in photos]
        self.servers: dict[str, Server] = {}
        self.result = CaseResult(
            processor=describe_processor(),
            cores=usable_cores(),
            seconds=seconds,
            connections=case.connections,
            photo_bytes=[len(photo) for photo in photos],
        )

    def enter_oodguard(self, bundle: Path) -> None:
        starts = []
        for _ in range(self.rounds):
            self.close()
            self.servers[OURS] = serve_oodguard(bundle, self.requests[0])
            starts.append(self.servers[OURS].start_seconds)
        with self.servers[OURS].awake() as port:
            status = closed_loop(port, [request(b"", route="GET /model")], 1, 0).answers[0]
        settings = f"defaults, {json.loads(status)['variant']}"
        self.result.servers[OURS] = ServerResult(settings=settings, start_seconds=starts)

    def enter_peer(self, peer: Peer, work: Path) -> None:
        settings = tuned(peer, self.case, self.requests, work)
        server = self.servers[peer.name] = peer.start(settings, self.requests[0])
        self.result.servers[peer.name] = ServerResult(
            form=peer.form, settings=str(settings), start_seconds=[server.start_seconds]
        )

    def measure_capacity(self, limit: Limit) -> None:
        for server in self.servers.values():
            with server.awake() as port:
                closed_loop(port, self.requests, self.case.connections, seconds=0)
        for turn in range(self.rounds):
            note(f"  Capacity, round {turn + 1}")
            self.result.limit.append(limit.rate(self.seconds))
            for name, server in self.servers.items():
                with server.awake() as port:
                    full = closed_loop(port, self.requests, self.case.connections, self.seconds)
                    alone = closed_loop(port, self.requests, 1, ONE_CLIENT_SHARE * self.seconds)
                own = self.result.servers[name]
                own.rates.append(full.with_verdicts().rate)
                own.one_client_ms += alone.with_verdicts().milliseconds
                own.proportional_mb = max(own.proportional_mb, server.proportional_mb())
                own.peak_mb = server.peak_mb()

    def measure_arrivals(self, fewest: int) -> None:
        """Each form's best peer and oodguard, at a share of that peer's capacity."""
        results = self.result.servers
        for form in self.case.targets:
            note(f"  Fixed arrivals, form {form}")
            peer = self.result.best_peer(form)
            rate = LOAD_SHARE * results[peer].capacity
            seconds = max(self.seconds, fewest / self.rounds / rate)
            # Beyond its capacity a server's queue only grows, and latency tells the run's length.
            latencies: dict[str, list[float]] = {
                name: [] for name in (OURS, peer) if results[name].capacity > rate
            }
            for seed in range(self.rounds):
                arrivals = poisson_arrivals(rate, seconds, seed)
                for name, milliseconds in latencies.items():
                    with self.servers[name].awake() as port:
                        run = open_loop(port, self.requests, arrivals)
                    milliseconds += run.with_verdicts().milliseconds
            self.result.arrivals[form] = Arrivals(rate=rate, milliseconds=latencies)

    def close(self) -> None:
        while self.servers:
            self.servers.popitem()[1].close()


def decoding_times(bundle: Path, photos: Sequence[bytes]) -> dict[str, list[float]]:
    spec = Bundle.open(bundle).manifest.input
    size = (spec.width, spec.height)
    decoders: dict[str, Callable[[bytes], object]] = {
        OURS: lambda photo: decode(photo, spec),
        "Pillow at full size": lambda photo: Image.open(io.BytesIO(photo)).resize(size),
    }
    times: dict[str, list[float]] = {name: [] for name in decoders}
    for photo in photos:
        for name, decoder in decoders.items():
            started = perf_counter()
            decoder(photo)
            times[name].append(1000 * (perf_counter() - started))
    return times


def peers_of(case: Case, bundle: Path, arguments: argparse.Namespace) -> Iterator[Peer]:
    for form in case.targets:
        model = bundle
        if form == "A" and case.preset:
            model = fitted_torch_model(arguments.data, arguments.work, case.preset)
        yield from (Peer(framework, form, model) for framework in arguments.framework)


def prepare(case: Case, bundle: Path, arguments: argparse.Namespace) -> None:
    case.photos(arguments.data, arguments.work)
    list(peers_of(case, bundle, arguments))


def measure(case: Case, bundle: Path, arguments: argparse.Namespace) -> CaseResult:
    photos = case.photos(arguments.data, arguments.work)
    with ExitStack() as stack:
        contest = Contest(case, photos, arguments.seconds, arguments.rounds)
        stack.callback(contest.close)
        contest.enter_oodguard(bundle)
        for peer in peers_of(case, bundle, arguments):
            contest.enter_peer(peer, arguments.work)
        limit = stack.enter_context(closing(Limit(bundle)))
        limit.use(photos, batches=(1, case.batch))
        contest.measure_capacity(limit)
        contest.measure_arrivals(arguments.arrivals)
    if "B-draft" in case.targets:
        contest.result.decoding_ms = decoding_times(bundle, photos)
    return contest.result


def named_bundle(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    if name not in CASES or not path:
        raise argparse.ArgumentTypeError(f"give CASE=PATH, with a case from {', '.join(CASES)}")
    return name, inputs.absolute(path)


def main() -> None:
    parser = inputs.argument_parser(__doc__, rounds=3)
    inputs.add_work_argument(parser)
    parser.add_argument("--case", nargs="+", action="extend", choices=CASES, help="run these anew")
    parser.add_argument(
        "--bundle", type=named_bundle, action="append", default=[], metavar="CASE=PATH"
    )
    parser.add_argument("--framework", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    parser.add_argument("--prepare", action="store_true", help="fill WORK, and measure nothing")
    parser.add_argument("--seconds", type=float, default=3, help="of load in each turn")
    parser.add_argument("--arrivals", type=int, default=100, help="the fewest behind a p99")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a .png or .svg to write")
    parser.add_argument("--report-only", action="store_true", help="print what WORK holds")
    arguments = parser.parse_args()

    (arguments.work / "results").mkdir(parents=True, exist_ok=True)
    files = {name: arguments.work / "results" / f"{name}.json" for name in CASES}
    missing = [name for name, file in files.items() if not file.exists()]
    chosen = [] if arguments.report_only else arguments.case or missing
    for name in chosen:
        note(f"Case {name}")
        bundle = dict(arguments.bundle).get(name) or inputs.made_bundle(
            arguments.data, arguments.work, CASES[name].preset or inputs.SMALL_BUNDLE
        )
        if arguments.prepare:
            prepare(CASES[name], bundle, arguments)
        else:
            files[name].write_text(measure(CASES[name], bundle, arguments).model_dump_json())
    if arguments.prepare:
        return

    results = {
        name: CaseResult.model_validate_json(file.read_text())
        for name, file in files.items()
        if file.exists()
    }
    if not results:
        raise SystemExit(f"{arguments.work} holds no results.")
    if earlier := [name for name in results if name not in chosen]:
        note(f"From an earlier run: {', '.join(earlier)}")
    print(report(results))
    if arguments.plot:
        from benchmarks.speed.plot import draw

        draw(results, arguments.plot)


if __name__ == "__main__":
    main()
