import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as reference

from oodguard_training import metrics

# Few distinct values, so that most examples have ties.
scores = st.lists(st.integers(-5, 5).map(float), min_size=1, max_size=60)
quick = settings(max_examples=40, derandomize=True, deadline=None)


@quick
@given(scores, scores)
def test_areas_and_curve_match_scikit_learn(inside, outside):
    truth, pooled = [0] * len(inside) + [1] * len(outside), inside + outside
    balance = [1 / len(inside)] * len(inside) + [1 / len(outside)] * len(outside)
    precision = reference.average_precision_score(truth, pooled, sample_weight=balance)
    false_alarms, caught, _ = reference.roc_curve(truth, pooled, drop_intermediate=False)

    assert metrics.auroc(inside, outside) == pytest.approx(reference.roc_auc_score(truth, pooled))
    assert metrics.aupr(inside, outside) == pytest.approx(precision)
    rejected, accepted = metrics.acceptance_curve(inside, outside)
    np.testing.assert_allclose([rejected, 1 - accepted], [false_alarms, caught], atol=1e-12)


@quick
@given(scores)
def test_the_paper_threshold_is_the_lowest_that_rejects_at_most_5_percent(inside):
    threshold, values = metrics.paper_threshold(inside), np.array(inside)
    assert 20 * (values >= threshold).sum() <= len(values)
    assert 20 * (values >= np.nextafter(threshold, -np.inf)).sum() > len(values)


@pytest.mark.parametrize(("hits", "trials"), [(0, 20), (3, 20), (20, 20), (117, 200)])
def test_shares_have_clopper_pearson_intervals(hits, trials):
    estimate = metrics.share(np.arange(trials) < hits)
    expected = stats.binomtest(hits, trials).proportion_ci(method="exact")
    assert estimate.value == hits / trials
    assert (estimate.low, estimate.high) == pytest.approx((expected.low, expected.high))


def test_a_binary_score_gets_its_balanced_accuracy_and_no_credit_for_ties():
    found = metrics.detection([0] * 98 + [1] * 2, [[0] * 30 + [1] * 70], gamma=0.5)
    assert found.accepted_at_5.value == found.accepted_at_gamma.value == 0.3
    assert found.auroc.value == pytest.approx((0.98 + 0.7) / 2)

    constant = metrics.detection([1] * 100, [[1] * 50], gamma=1)
    assert constant.accepted_at_5.value == 1
    assert constant.accepted_at_gamma.value == 0
    assert constant.auroc.value == constant.aupr.value == 0.5


def test_the_mean_over_sets_ignores_their_sizes_and_never_claims_certainty():
    inside, easy, hard = np.arange(100), [1000] * 10, [-1] * 500
    assert metrics.detection(inside, [easy, hard], gamma=50).accepted_at_5.value == 0.5
    assert metrics.detection(inside, [easy], gamma=50).accepted_at_5.high > 0.25


def test_intervals_cover_the_truth_for_two_gaussians(monkeypatch):
    monkeypatch.setattr(metrics, "RESAMPLES", 200)
    # Few ID images and many OOD ones: here the luck of the threshold outweighs the binomial error.
    shift, random = 2, np.random.default_rng(0)
    accepted, area = stats.norm.cdf(stats.norm.ppf(0.95) - shift), stats.norm.cdf(shift / 2**0.5)
    runs = [
        metrics.detection(random.normal(size=200), [random.normal(shift, size=600)], gamma=0)
        for _ in range(40)
    ]
    assert sum(r.accepted_at_5.low <= accepted <= r.accepted_at_5.high for r in runs) >= 35
    assert sum(r.auroc.low <= area <= r.auroc.high for r in runs) >= 35
    assert max(r.auroc.high - r.auroc.low for r in runs) < 0.07


@pytest.mark.parametrize("bad", [[], [0, np.nan], [np.inf]])
def test_missing_or_broken_scores_are_refused(bad):
    with pytest.raises(ValueError, match="finite"):
        metrics.auroc([0, 1], bad)
