import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from oodguard.calibration import Calibration, images_needed, threshold_rank
from oodguard.errors import CalibrationError


@pytest.mark.parametrize(
    ("count", "rank", "strict_rank"),
    [(59, 57, 59), (100, 96, 99), (200, 191, 196), (500, 476, 484), (2000, 1901, 1917)],
)
def test_ranks_match_the_conformal_tables(count, rank, strict_rank):
    assert threshold_rank(count, 0.05) == rank
    assert threshold_rank(count, 0.05, confidence=0.95) == strict_rank


def test_rank_is_exact_where_float_arithmetic_is_not():
    assert math.ceil(150 * (1 - 0.18)) == 124
    assert threshold_rank(149, 0.18) == 123


@pytest.mark.parametrize(
    ("rate", "confidence", "needed"),
    [(0.05, None, 19), (0.01, None, 99), (0.05, 0.95, 59), (0.05, 0.99, 90), (0.01, 0.95, 299)],
)
def test_too_few_scores_are_refused_with_the_number_needed(rate, confidence, needed):
    assert images_needed(rate, confidence) == needed
    assert threshold_rank(needed, rate, confidence) == needed
    with pytest.raises(CalibrationError, match=f"at least {needed} "):
        threshold_rank(needed - 1, rate, confidence)


@pytest.mark.parametrize("rate", [0, 1, 5, -0.1, math.nan, math.inf, 5e-324])
def test_impossible_rates_are_refused(rate):
    with pytest.raises(CalibrationError):
        Calibration.at_rate(np.arange(100), rate)


def test_a_score_that_is_not_finite_is_refused():
    with pytest.raises(CalibrationError, match="not finite"):
        Calibration.at_rate([*range(50), math.nan], 0.05)


@given(st.lists(st.integers(0, 12), min_size=21, max_size=60), st.integers(5, 60))
def test_leaving_each_score_out_in_turn_rejects_at_most_the_rate(scores, percent):
    """The guarantee in its exact form: it holds for every exchangeable sample, ties included."""
    rejected = sum(
        score >= Calibration.at_rate(scores[:at] + scores[at + 1 :], percent / 100).threshold
        for at, score in enumerate(scores)
    )
    assert rejected * 100 <= percent * len(scores)


@given(st.lists(st.integers(0, 30), min_size=19, max_size=80), st.integers(-1, 31))
def test_rejection_agrees_with_the_p_value(scores, score):
    calibration = Calibration.at_rate(scores, 0.05)
    expected = (1 + sum(other >= score for other in scores)) / (len(scores) + 1)
    assert calibration.p_value(score) == expected
    assert (score >= calibration.threshold) == (expected <= 0.05)


def simulate(distribution, count, rate, confidence=None, runs=1500):
    samples = distribution.rvs((runs, count), random_state=0)
    calibrations = [Calibration.at_rate(sample, rate, confidence) for sample in samples]
    return calibrations, distribution.sf([calibration.threshold for calibration in calibrations])


@pytest.mark.parametrize(("count", "rate"), [(19, 0.05), (199, 0.05), (99, 0.01), (149, 0.18)])
def test_mean_reject_rate_over_many_calibrations(count, rate):
    _, continuous = simulate(stats.lognorm(1), count, rate)
    assert continuous.mean() == pytest.approx(rate, abs=4 * stats.sem(continuous))
    _, tied = simulate(stats.poisson(3), count, rate)
    assert 0 < tied.mean() <= rate


def test_confidence_bounds_each_single_threshold():
    _, rates = simulate(stats.norm(), 200, 0.05, confidence=0.95)
    assert 0 < (rates > 0.05).mean() <= 0.05


def test_the_interval_covers_the_true_rate():
    calibrations, rates = simulate(stats.norm(), 100, 0.05)
    low, high = np.array([calibration.interval() for calibration in calibrations]).T
    assert ((low <= rates) & (rates <= high)).mean() == pytest.approx(0.95, abs=0.02)


def test_a_threshold_by_hand_implies_a_rate_and_a_binomial_interval():
    calibration = Calibration.at_threshold(np.arange(1, 200), 180.5)
    assert calibration.reject_rate == 20 / 200
    assert calibration.interval() == pytest.approx(tuple(stats.binomtest(19, 199).proportion_ci()))
    assert Calibration.at_threshold(np.arange(1, 200), 1e9).interval()[0] == 0
    assert Calibration.at_threshold(np.arange(1, 200), -1e9).interval()[1] == 1
