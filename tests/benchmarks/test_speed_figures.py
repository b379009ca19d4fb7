"""The arithmetic that the speed benchmarks' figures rest on."""

import numpy as np
import pytest

from benchmarks.speed.figures import percentile, poisson_arrivals, ratios, spread, table
from benchmarks.speed.stopwatch import Stopwatch


@pytest.mark.parametrize(
    ("count", "percent", "expected"), [(100, 50, 50), (100, 99, 99), (10, 99, 10), (1, 50, 1)]
)
def test_a_percentile_is_the_nearest_rank(count, percent, expected):
    assert percentile(range(count, 0, -1), percent) == expected


def test_arrivals_have_the_rate_and_exponential_gaps():
    arrivals = poisson_arrivals(rate=200, seconds=100, seed=0)
    gaps = np.diff(arrivals)
    assert len(arrivals) == 20_000
    assert gaps.min() >= 0
    assert gaps.mean() == pytest.approx(1 / 200, rel=0.01)
    assert (gaps > 1 / 200).mean() == pytest.approx(np.exp(-1), abs=0.01)


def test_a_seed_fixes_the_schedule():
    assert poisson_arrivals(9, 3, seed=1) == poisson_arrivals(9, 3, seed=1)
    assert poisson_arrivals(9, 3, seed=1) != poisson_arrivals(9, 3, seed=2)


def test_ratios_are_taken_round_by_round():
    assert spread(ratios([20, 90, 40], [10, 30, 40])) == "2.00 (1.00 to 3.00)"


def test_a_table_leaves_missing_cells_blank():
    assert table([{"a": 1}, {"b": 2}]) == "| a | b |\n| --- | --- |\n| 1 |  |\n|  | 2 |\n"


def test_time_in_an_inner_stage_is_not_counted_twice():
    now = 0

    def slow_items():
        nonlocal now
        for item in range(3):
            now += 1
            yield item

    watch = Stopwatch(lambda: now)
    with watch.stage("mining"):
        for _ in watch.drawing("data", slow_items()):
            now += 10
    assert watch.seconds == {"mining": 30, "data": 3}
