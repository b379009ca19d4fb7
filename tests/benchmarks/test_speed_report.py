from benchmarks.speed.report import report
from benchmarks.speed.results import OURS, Arrivals, CaseResult, ServerResult


def last_rows(our_rate, latencies):
    """The one row of the tables of throughput and of latency, as cells."""
    rates = {OURS: our_rate, "LitServe A": 80, "mosec A": 100}
    servers = {
        name: ServerResult(
            form=None if name == OURS else "A", start_seconds=[1], rates=[rate], one_client_ms=[5]
        )
        for name, rate in rates.items()
    }
    result = CaseResult(
        processor="A processor (AVX2)",
        cores=2,
        seconds=1,
        connections=4,
        photo_bytes=[1000],
        servers=servers,
        limit=[300],
        arrivals={"A": Arrivals(rate=70, milliseconds=latencies)},
    )
    rows = [line for line in report({"best": result}).splitlines() if line.startswith("| best")]
    return [[cell.strip() for cell in row.split("|")[2:-1]] for row in rows[:2]]


def test_ratios_are_to_the_best_peer():
    throughput, latency = last_rows(250, {OURS: [10, 30], "mosec A": [20, 50]})
    assert throughput[:5] == ["mosec, PyTorch", "250", "100", "2.50", "2, met"]
    assert throughput[5:] == ["300", "0.83 (0.9, **missed**)"]
    assert latency[3:] == ["30.0", "50.0", "0.60", "0.5, **missed**", "2"]


def test_an_overloaded_server_misses_both_targets():
    throughput, latency = last_rows(60, {"mosec A": [50]})
    assert throughput[3:5] == ["0.60", "2, **missed**"]
    assert latency[3:7] == ["overloaded", "50.0", "", "0.5, **missed**"]
