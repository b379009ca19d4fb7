"""The serving benchmark's results as Markdown."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from benchmarks.speed.cases import CASES, FORM_NAMES, LIMIT_TARGET, LOAD_SHARE, P99_TARGET, Case
from benchmarks.speed.figures import number, percentile, ratios, spread, table
from benchmarks.speed.peers.setup import Form
from benchmarks.speed.results import OURS, CaseResult

Row = dict[str, object]


def report(results: Mapping[str, CaseResult]) -> str:
    """Each case in full, then the tables of docs/speed.md."""
    parts = [part for name, result in results.items() for part in _details(CASES[name], result)]
    legend = "Medians, with the range over rounds. A peer's worker has one thread.\n"
    machines = {f"{result.cores} cores of {result.processor}" for result in results.values()}
    heading = f"### Beside the best peer\n\nOn {' and '.join(sorted(machines))}.\n"
    pairs = [(CASES[name], each, form) for name, each in results.items() for form in each.arrivals]
    tables = [
        table([_pair(*pair) | cells(*pair) for pair in pairs])
        for cells in (_throughput, _latency, _footprint)
    ]
    return "\n".join([legend, *parts, heading, *tables])


def _tails(milliseconds: Sequence[float]) -> str:
    """With the count, as the p99 of under a hundred requests is only the slowest of them."""
    p50, p99 = (number(percentile(milliseconds, percent)) for percent in (50, 99))
    return f"{p50} / {p99} ({len(milliseconds):,})"


def _details(case: Case, result: CaseResult) -> Iterator[str]:
    yield f"### {case.title}\n"
    yield (
        f"{result.cores} cores of {result.processor}, {result.connections} connections, "
        f"{len(result.limit)} × "
        f"{result.seconds:g} s, {len(result.photo_bytes)} images of "
        f"{spread([size / 1000 for size in result.photo_bytes])} kB. "
        "Latencies are p50 / p99 in ms (requests).\n"
    )
    rows: list[Row] = []
    for name, own in result.servers.items():
        row: Row = {
            "Server": name,
            "Settings": own.settings,
            "Requests a second": spread(own.rates),
            "One client": _tails(own.one_client_ms),
        }
        for form, arrivals in result.arrivals.items():
            heading = f"At {number(arrivals.rate)} a second ({LOAD_SHARE:.0%} of {form})"
            if name in arrivals.milliseconds:
                row[heading] = _tails(arrivals.milliseconds[name])
            else:
                row[heading] = "overloaded" if name == OURS else ""
        row["PSS, MB"], row["Summed peak RSS, MB"] = map(number, (own.proportional_mb, own.peak_mb))
        rows.append(row | {"First answer, s": spread(own.start_seconds)})
    yield table([*rows, {"Server": "Decode and graph", "Requests a second": spread(result.limit)}])
    if result.decoding_ms:
        times = result.decoding_ms.items()
        yield table([{"Decoding alone": name, "ms": spread(each)} for name, each in times])


def _pair(case: Case, result: CaseResult, form: Form) -> Row:
    framework = result.best_peer(form).split()[0]
    return {"Case": case.title, "Peer": f"{framework}, {FORM_NAMES[form]}"}


def _against(target: float, *, met: bool) -> str:
    return f"{target:g}, {'met' if met else '**missed**'}"


def _throughput(case: Case, result: CaseResult, form: Form) -> Row:
    ours, peer = result.servers[OURS], result.servers[result.best_peer(form)]
    gains, least = ratios(ours.rates, peer.rates), case.targets[form]
    share = median(ratios(ours.rates, result.limit))
    verdict = f" ({_against(LIMIT_TARGET, met=share >= LIMIT_TARGET)})" if form == "A" else ""
    return {
        "Our requests a second": number(ours.capacity),
        "Peer's": number(peer.capacity),
        "Ratio": spread(gains),
        "At least": _against(least, met=median(gains) >= least) if least else "",
        "Limit": number(median(result.limit)),
        "Our share of it": number(share) + verdict,
    }


def _latency(case: Case, result: CaseResult, form: Form) -> Row:
    names, latencies = (OURS, result.best_peer(form)), result.arrivals[form].milliseconds
    alone = [number(percentile(result.servers[name].one_client_ms, 50)) for name in names]
    # A server that is too slow for the arrivals has no bound on its latency.
    ours, peer = (percentile(latencies.get(name, [math.inf]), 99) for name in names)
    met = ours / peer <= P99_TARGET
    return {
        "Our median, ms": alone[0],
        "Peer's median": alone[1],
        "Our p99": number(ours) if OURS in latencies else "overloaded",
        "Peer's p99": number(peer),
        "Ratio": number(ours / peer) if OURS in latencies else "",
        "At most": _against(P99_TARGET, met=met) if case.targets[form] else "",
        "Requests": f"{len(latencies[names[1]]):,}",
    }


def _footprint(_: Case, result: CaseResult, form: Form) -> Row:
    ours, peer = result.servers[OURS], result.servers[result.best_peer(form)]
    return {
        "Our MB": number(ours.proportional_mb),
        "Peer's MB": number(peer.proportional_mb),
        "Our first answer, s": number(median(ours.start_seconds)),
        "Peer's": number(median(peer.start_seconds)),
    }
