"""The serving benchmark's results as Markdown."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from benchmarks.speed.cases import CASES, LOAD_SHARE, P99_TARGET, Case
from benchmarks.speed.figures import number, percentile, ratios, spread, table
from benchmarks.speed.results import OURS, CaseResult

Row = dict[str, object]


def report(results: Mapping[str, CaseResult]) -> str:
    targets = [row for name, result in results.items() for row in _targets(CASES[name], result)]
    parts = [part for name, result in results.items() for part in _details(CASES[name], result)]
    legend = "Medians, with the range over rounds. A peer's worker has one thread.\n"
    machines = {f"{result.cores} cores of {result.processor}" for result in results.values()}
    heading = f"### Targets\n\nOn {' and '.join(sorted(machines))}.\n"
    return "\n".join([legend, *parts, heading, table(targets)])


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
                row[heading] = "overloaded" if own.form in (form, None) else ""
        row["PSS, MB"], row["Summed peak RSS, MB"] = map(number, (own.proportional_mb, own.peak_mb))
        rows.append(row | {"First answer, s": spread(own.start_seconds)})
    yield table([*rows, {"Server": "Decode and graph", "Requests a second": spread(result.limit)}])
    if result.decoding_ms:
        times = result.decoding_ms.items()
        yield table([{"Decoding alone": name, "ms": spread(each)} for name, each in times])


def _targets(case: Case, result: CaseResult) -> Iterator[Row]:
    def row(measure: str, ratio: str, target: str = "", met: bool = False) -> Row:
        cells: Row = {"Case": case.title, "Measure": measure, "Ratio": ratio, "Target": target}
        return cells | {"Met": ("yes" if met else "no") if target else ""}

    def throughput(other: str, rates: Sequence[float], least: float | None) -> Row:
        gains = ratios(result.servers[OURS].rates, rates)
        measure = f"Requests a second, to {other}"
        if least is None:
            return row(measure, spread(gains))
        return row(measure, spread(gains), f"at least {least:g}", median(gains) >= least)

    for form, least in case.targets.items():
        peer = result.best_peer(form)
        yield throughput(peer, result.servers[peer].rates, least)
    yield throughput("the limit", result.limit, case.limit_target)
    for form, arrivals in result.arrivals.items():
        peer, latencies = result.best_peer(form), arrivals.milliseconds
        measure = f"p99 at {LOAD_SHARE:.0%} of its capacity, to {peer}"
        target = f"at most {P99_TARGET:g}" if case.targets[form] else ""
        if OURS in latencies:
            share = percentile(latencies[OURS], 99) / percentile(latencies[peer], 99)
            yield row(measure, number(share), target, share <= P99_TARGET)
        else:
            yield row(measure, "overloaded", target)
