"""`fit` offers a lossy variant only if it keeps the verdicts, on both sides of γ."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oodguard import Guard
from oodguard.bundle.files import MODEL
from oodguard.calibration import Calibration
from oodguard.runtime import bf16, sessions
from oodguard.teaching.offline import teach_bundle
from oodguard_training import fit
from oodguard_training.bundling import variants
from oodguard_training.bundling.variants import Agreement, outliers_lost
from oodguard_training.fitting.add_class import add_class
from tests.support.bf16 import needs_openvino, pretend_bf16
from tests.support.pictures import scene, write_classes

TINY = {"backbone": "test_resnet.r160_in1k", "size": 128, "groups": False}
SCORES = np.random.default_rng(0).normal(size=400)
CALIBRATION = Calibration.at_rate(SCORES, 0.05)
AT_RISK = SCORES[np.abs(SCORES - CALIBRATION.threshold).argsort()[: variants.COMPARED_PHOTOS]]


def outputs(scores, relabelled=0):
    logits = np.eye(2)[(np.arange(len(scores)) < relabelled).astype(int)]
    return {"score": np.asarray(scores), "logits": logits}


def agreement(gaps, relabelled=0):
    return Agreement.of(outputs(AT_RISK), outputs(AT_RISK + gaps, relabelled), CALIBRATION)


@given(st.integers(0, 1000))
def test_a_little_noise_passes_and_much_does_not(seed):
    noise = np.random.default_rng(seed).normal(size=len(AT_RISK))
    assert agreement(0.05 * noise).holds(len(SCORES))
    assert not agreement(0.35 * noise).holds(len(SCORES))


@pytest.mark.parametrize("shift", [-0.15, 0.15])
def test_a_shift_either_way_fails_and_is_counted_on_its_side(shift):
    found = agreement(shift)
    before, after = (np.sum(AT_RISK + each >= CALIBRATION.threshold) for each in (0, shift))
    assert (found.now_rejected, found.now_accepted) == (
        max(after - before, 0),
        max(before - after, 0),
    )
    assert not found.holds(len(SCORES))


def test_other_labels_or_a_score_that_is_not_finite_fail():
    assert agreement(0, relabelled=1).holds(len(SCORES))
    assert not agreement(0, relabelled=10).holds(len(SCORES))
    assert not agreement(np.where(np.arange(len(AT_RISK)), 0, np.nan)).holds(len(SCORES))


def test_only_an_outlier_that_was_clearly_rejected_counts_as_lost():
    main = outputs(CALIBRATION.threshold + np.array([-1, 0.1, 5, 5, 5, 5]))
    variant = outputs(CALIBRATION.threshold + np.array([-1, -0.1, 2, -1, np.nan, np.inf]))
    assert outliers_lost(main, variant, CALIBRATION) == 3


def pretend_faster(patch):
    pretend_bf16(patch)

    def seconds(engine, _):
        return 1 if isinstance(engine._session, sessions.Bf16Session) else 2

    patch.setattr(variants, "_seconds", seconds)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), {"a": 50, "b": 50})


@pytest.fixture(scope="module")
def offering(photos, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        pretend_faster(patch)
        return fit(None, photos, tmp_path_factory.mktemp("fit") / "shop", **TINY).bundle


@needs_openvino
def test_the_variant_is_served_within_the_tolerance_of_the_main_graph(offering, monkeypatch):
    images, scores = [scene(seed) for seed in range(900, 908)], {}
    for present in (True, False):
        pretend_bf16(monkeypatch, present=present)
        guard = Guard.load(offering.path, "cpu")
        scores[guard.variant] = [each.ood_score for each in guard.predict_many(images)]
    tolerance = offering.manifest.score_tolerance
    assert scores[bf16.NAME] == pytest.approx(scores[MODEL], abs=tolerance)


@needs_openvino
def test_a_variant_that_is_right_on_photos_and_accepts_blank_frames_is_left_out(
    photos, tmp_path, monkeypatch, capsys
):
    pretend_faster(monkeypatch)
    run = sessions.Bf16Session.run

    def blind(session, pixels):
        logits, scores, embeddings = run(session, pixels)
        return [logits, np.where(pixels.std((1, 2, 3)) == 0, -100, scores), embeddings]

    monkeypatch.setattr(sessions.Bf16Session, "run", blind)
    assert fit(None, photos, tmp_path / "shop", **TINY).bundle.manifest.cpu_variants == {}
    assert "outliers let in: 3 of 9" in capsys.readouterr().err


@needs_openvino
def test_exact_offers_no_variant(photos, tmp_path, monkeypatch):
    pretend_faster(monkeypatch)
    exact = fit(None, photos, tmp_path / "shop", exact=True, **TINY).bundle
    assert exact.manifest.cpu_variants == {}


def write_yellow(folder, count):
    folder.mkdir(parents=True)
    for seed in range(count):
        scene(500 + seed, tint=(250, 250, 0)).save(folder / f"{seed}.png")
    return folder


@needs_openvino
@pytest.mark.parametrize("present", [True, False])
def test_add_class_measures_the_variant_again_or_drops_it(offering, tmp_path, monkeypatch, present):
    pretend_faster(monkeypatch)
    pretend_bf16(monkeypatch, present=present)
    add_class(offering.path, write_yellow(tmp_path / "new" / "c", 25).parent, tmp_path / "grown")
    pretend_bf16(monkeypatch)
    guard = Guard.load(tmp_path / "grown", "cpu")
    assert guard.variant == (bf16.NAME if present else MODEL)
    assert guard.predict(scene(999, tint=(250, 250, 0))).label == "c"


@needs_openvino
def test_a_lesson_taught_in_bf16_holds_with_and_without_it(offering, tmp_path, monkeypatch):
    pretend_bf16(monkeypatch)
    teach_bundle(offering.path, write_yellow(tmp_path / "yellow", 5), tmp_path / "taught")
    for present, variant in ((True, bf16.NAME), (False, MODEL)):
        pretend_bf16(monkeypatch, present=present)
        guard = Guard.load(tmp_path / "taught", "cpu")
        assert guard.variant == variant
        assert guard.predict(scene(999, tint=(250, 250, 0))).rejected
        assert not guard.predict(scene(999, tint=(190, 70, 70))).rejected
