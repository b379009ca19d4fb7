"""The bound on wrong answers: its guarantee by simulation, and its test against MAPIE's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mapie.risk_control import BinaryClassificationController

from oodguard.calibration.error_bound import ANSWER, ErrorBound, answers_needed, least_confidence
from oodguard.errors import CalibrationError


def answers(count, seed, slope):
    """Confidence is uniform, and an answer is wrong with probability slope * (1 - confidence)."""
    generator, drawn = np.random.default_rng(seed), np.zeros(count, ANSWER)
    drawn["confidence"] = generator.random(count)
    drawn["wrong"] = generator.random(count) < slope * (1 - drawn["confidence"])
    return drawn


@settings(max_examples=12)
@given(st.integers(100, 1500), st.floats(0.02, 0.2), st.floats(0.5, 5))
def test_the_true_error_exceeds_the_bound_in_at_most_a_tenth_of_calibrations(count, most, excess):
    slope, broken = min(1, 2 * most * excess), 0
    for seed in range(200):
        try:
            cut = least_confidence(answers(count, seed, slope), most, None)
        except CalibrationError:
            continue
        broken += slope * (1 - cut) / 2 > most
    assert broken <= 20


@pytest.mark.parametrize("seed", range(5))
def test_it_takes_the_cut_that_mapie_takes_from_the_same_candidates(seed):
    drawn = answers(2000, seed, 0.15)
    ranks = np.linspace(2000, answers_needed(0.05, cuts=8), 8).astype(int)[1:]
    cuts = np.append(0, np.nextafter(np.sort(drawn["confidence"])[::-1][ranks], 2))
    reference = BinaryClassificationController(
        lambda confidence: np.column_stack([1 - confidence, confidence]),
        "precision",
        target_level=0.95,
        list_predict_params=cuts,
        fwer_method="bonferroni",
    ).calibrate(drawn["confidence"], (~drawn["wrong"]).astype(int))
    assert least_confidence(drawn, 0.05, None) == reference.valid_predict_params.min() > 0


def test_it_says_how_many_answers_it_needs_and_counts_only_accepted_ones():
    perfect = answers(114, 0, slope=0)
    assert ErrorBound(perfect, 0.02).at(1, None, strict=True).min_confidence == 0
    perfect["score"][0] = 1
    with pytest.raises(CalibrationError, match=r"at least 114 accepted .* there are 113"):
        ErrorBound(perfect, 0.02).at(1, None, strict=True)
    assert ErrorBound(perfect, 0.02).at(1, None, strict=False).uncertain_share(1) == 1
