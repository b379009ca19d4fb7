import numpy as np
import pytest
from scipy import stats

from oodguard import drift
from oodguard.calibration import highest_rate
from oodguard.drift import FalseAlarmBudget, class_mix_alarm, score_alarm
from tests.support.streams import images_until_alarm

SHARES = [0.5, 0.3, 0.15, 0.05, 0]
SOURCES = {
    "scores": lambda rng, count: rng.normal(size=count),
    "tied scores": lambda rng, count: rng.poisson(2, count).astype(float),
    "classes": lambda rng, count: rng.choice(len(SHARES), count, p=SHARES),
}


def alarm_for(source, calibration, budget=drift.DEFAULT_BUDGET):
    if source == "classes":
        return class_mix_alarm(np.bincount(calibration, minlength=len(SHARES)).tolist(), budget)
    return score_alarm(np.sort(calibration), budget)


def false_alarm_share(source, budget, runs=100):
    rng, draw = np.random.default_rng(0), SOURCES[source]
    alarms = (alarm_for(source, draw(rng, 60), budget) for _ in range(runs))
    return np.mean([bool(images_until_alarm(each, draw(rng, budget.images))) for each in alarms])


@pytest.mark.parametrize("source", SOURCES)
def test_clean_streams_keep_the_promise_with_few_calibration_images(source):
    assert false_alarm_share(source, FalseAlarmBudget(chance=0.05, images=3000)) <= 0.05


def test_taking_the_calibration_set_for_the_truth_would_break_it(monkeypatch):
    monkeypatch.setattr(drift, "highest_rate", lambda hits, n, _: (hits + 1) / (n + 1))
    assert false_alarm_share("scores", FalseAlarmBudget(chance=0.05, images=3000)) > 0.3


@pytest.mark.parametrize("hits", [0, 7, 50])
def test_the_bound_is_clopper_pearson(hits):
    exact = stats.binomtest(hits, 50, alternative="less").proportion_ci(0.999).high
    assert highest_rate(hits, 50, 0.001) == pytest.approx(exact)


def test_blocks_give_the_sums_of_the_plain_recursion():
    rng = np.random.default_rng(1)
    calibration, stream = np.sort(rng.normal(size=500)), rng.normal(0.35, size=400)
    alarm = score_alarm(calibration)
    alarm.observe(stream)
    sums = 0
    for hits in alarm._events(stream)[:, alarm._watched]:
        sums = np.maximum(0, sums + np.where(hits, alarm._on_hit, alarm._on_miss))
    assert 0.1 < alarm.evidence == pytest.approx(sums.max())


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("scores", lambda values, rng: np.where(rng.random(len(values)) < 0.1, 9, values)),
        ("scores", lambda values, _: values + 0.7),
        ("scores", lambda values, _: values - 0.7),
        ("classes", lambda values, rng: np.where(rng.random(len(values)) < 0.1, 4, values)),
        ("classes", lambda values, _: values[values != 1]),
    ],
)
def test_a_change_rings_soon_however_long_the_calm_and_ends_after_its_cause(source, change):
    rng, draw = np.random.default_rng(2), SOURCES[source]
    alarm = alarm_for(source, draw(rng, 700))
    assert images_until_alarm(alarm, draw(rng, 20_000)) is None
    assert images_until_alarm(alarm, change(draw(rng, 1000), rng))
    alarm.observe(change(draw(rng, 20_000), rng))
    assert alarm.ringing
    alarm.observe(draw(rng, 3000))
    assert not alarm.ringing


def test_one_class_never_rings():
    alarm = class_mix_alarm([19])
    assert images_until_alarm(alarm, np.zeros(5000, int)) is None
