"""Photos that belong together: finding them, and counting them as one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

from oodguard.calibration import Calibration, neighbours
from oodguard.calibration.groups import find_groups, subfolder_names
from oodguard.calibration.held_out import HeldOut
from oodguard.calibration.neighbours import nearest, unit
from oodguard.errors import CalibrationError


def shots(sizes, seed=0):
    """Unit vectors in three classes, with `sizes[g]` near copies of each of them."""
    generator, groups = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    means, subjects = (generator.normal(size=(count, 64)) for count in (3, len(sizes)))
    noise = 0.15 * generator.normal(size=(len(groups), 64))
    return unit(means[groups % 3] + subjects[groups] + noise), groups % 3, groups


@settings(max_examples=25)
@given(st.lists(st.integers(1, 12), min_size=30, max_size=60), st.integers(0, 99))
def test_bursts_are_found_and_nothing_else_is_joined(sizes, seed):
    points, labels, truth = shots(sizes, seed)
    assert adjusted_rand_score(truth, find_groups(points, labels, [None] * len(truth))) == 1


def test_names_and_times_join_photos_but_a_steady_stream_is_no_burst():
    labels = np.array([0] * 6 + [1] * 20)
    times = np.array([0, 4, 100, np.nan, np.nan, 300, *range(0, 100, 5)])
    names = [None, None, None, "box", None, "box", *[None] * 20]
    assert find_groups(None, labels, names, times).tolist() == [0, 0, 1, 2, 3, 2, *range(4, 24)]


def test_a_subfolder_that_holds_its_whole_class_is_no_group():
    names = subfolder_names("aaabb", ["x", "x", "y", "images", "images"])
    assert names == [("a", "x"), ("a", "x"), ("a", "y"), None, None]


def test_neighbours_match_scikit_learn_and_the_trees_keep_near_copies_together(monkeypatch):
    points, _, groups = shots([2] * 600)
    reference = NearestNeighbors(metric="cosine").fit(points).kneighbors(n_neighbors=3)[1]
    assert (nearest(points, 3) == reference).mean() > 0.999
    monkeypatch.setattr(neighbours, "EXACT_UP_TO", 100)
    monkeypatch.setattr(neighbours, "LEAF_SIZE", 100)
    found = nearest(points, 3)
    assert (groups[found[:, 0]] == groups).mean() > 0.98
    assert all(len(set(row)) == 3 for row in found.tolist())


def held_out(scores, groups):
    logits = np.zeros((len(scores), 2))
    return HeldOut([""] * len(scores), logits, scores, np.zeros(len(scores), int), groups)


def test_the_interval_counts_groups_and_covers_the_true_rate():
    generator, groups, covered, rates = np.random.default_rng(0), np.arange(300) // 10, 0, []
    for _ in range(300):
        scores = generator.random(30)[groups] + 1e-4 * generator.random(300)
        calibration, _ = held_out(scores, groups).calibrate(0.05)
        low, high = calibration.interval()
        rates.append(1 - calibration.threshold)
        covered += low <= rates[-1] <= high
    assert calibration.groups == 30
    assert covered >= 0.93 * 300
    assert np.mean(rates) <= 0.05 + 1 / 31
    with pytest.raises(CalibrationError, match="at least 59 calibration groups"):
        Calibration.at_rate(scores, 0.05, 0.95, groups=30)


def test_one_large_burst_among_independent_photos_counts_once():
    groups = np.append(np.arange(40), np.full(200, 40))
    calibration, counts = held_out(np.append(np.arange(40.0), np.zeros(200)), groups).calibrate(
        0.05
    )
    assert (len(calibration.scores), calibration.groups, sum(counts)) == (41, None, 41)
    assert calibration.threshold == pytest.approx(38)
