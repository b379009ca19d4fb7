import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats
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


def score_statistic(gained, lost, count, difference):
    """Rao's statistic for a trinomial, with the nuisance share found by a numerical search."""
    seen = np.array([gained, lost, count - gained - lost])

    def shares(share_lost):
        return np.array([share_lost + difference, share_lost, 1 - 2 * share_lost - difference])

    best = optimize.minimize_scalar(
        lambda share: -special.xlogy(seen, shares(share)).sum(),
        bounds=(max(0, -difference), (1 - difference) / 2),
        options={"xatol": 1e-12},
    )
    return stats.chisquare(seen, count * shares(best.x)).statistic


def paired_change(gained, lost, count):
    order = np.arange(count)
    return metrics.paired_shares(order < gained, order >= count - lost).change


@pytest.mark.parametrize(
    "counts", [(1, 7, 21), (0, 0, 50), (12, 0, 300), (0, 3, 4), (40, 55, 1000), (5, 5, 10)]
)
def test_a_paired_interval_ends_where_the_score_test_rejects(counts):
    change = paired_change(*counts)
    assert change.low < change.value == (counts[0] - counts[1]) / counts[2] < change.high
    for end in (change.low, change.high):
        assert score_statistic(*counts, end) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3)


def test_paired_intervals_cover_the_truth_and_stay_in_range():
    count = 30
    outcomes = [(g, lost) for g in range(count + 1) for lost in range(count + 1 - g)]
    changes = [paired_change(*outcome, count) for outcome in outcomes]
    assert all(-1 <= each.low <= each.value <= each.high <= 1 for each in changes)
    cells = [(g, lost, count - g - lost) for g, lost in outcomes]
    for gain, loss in [(0.02, 0.02), (0.1, 0.03), (0.35, 0.01), (0.2, 0.4)]:
        chances = stats.multinomial.pmf(cells, count, [gain, loss, 1 - gain - loss])
        assert chances @ [each.low <= gain - loss <= each.high for each in changes] > 0.935


def test_the_paired_bootstrap_agrees_with_delong():
    random = np.random.default_rng(0)
    inside, outside = (random.normal(size=n) + random.normal(0, 0.3, (2, n)) for n in (300, 200))
    outside += [[1.5], [1.3]]
    at_5, area = metrics.paired_detection(inside, outside)
    wins = (outside[:, :, None] > inside[:, None]).astype(float)
    gap = wins[0] - wins[1]
    margin = 1.96 * np.hypot(stats.sem(gap.mean(0)), stats.sem(gap.mean(1)))
    assert area.change.value == pytest.approx(gap.mean())
    expected = [gap.mean() - margin, gap.mean() + margin]
    assert [area.change.low, area.change.high] == pytest.approx(expected, abs=0.2 * margin)
    thresholds = np.sort(inside)[:, [-16]]
    assert [at_5.first, at_5.second] == pytest.approx((outside <= thresholds).mean(1))
    assert at_5.change.low < at_5.first - at_5.second < at_5.change.high
