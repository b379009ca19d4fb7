"""`oodguard harden`, from a bundle and folders to a served bundle with a proof."""

import shutil
import subprocess
import sys
from dataclasses import replace

import httpx
import numpy as np
import pytest

from oodguard import Guard
from oodguard.bundle.files import CERTIFIED
from oodguard.errors import LetsInTooMuchError, UsageError
from oodguard.images import decode
from oodguard_training import fit
from oodguard_training.evaluate import evaluate
from oodguard_training.evaluate.config import EvalConfig
from oodguard_training.fitting.add_class import add_class
from oodguard_training.guards.hardened import CertifiedScore
from oodguard_training.harden import training
from oodguard_training.harden.config import HardenConfig
from oodguard_training.harden.run import harden
from oodguard_training.models.interval import Shape
from oodguard_training.train import loop
from tests.support.pictures import scene, write_classes
from tests.support.toy import FINITE_GRAPH, write_toy_bundle

BLUE = (40, 40, 230)


@pytest.fixture(scope="module", autouse=True)
def tiny_network():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "SHAPES", (Shape(8, 4, 4, 0, 2, True), Shape(16, 4), Shape(1, 1)))
        patch.setattr(training, "BATCH", 16)
        yield


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("harden")
    write_classes(root / "photos", {"a": 110, "b": 110})
    for name, seeds in (("blue", range(500, 560)), ("more-blue", range(600, 620))):
        (root / name).mkdir()
        for seed in seeds:
            scene(seed, tint=BLUE).save(root / name / f"{seed}.png")
    tiny = {"backbone": "test_resnet.r160_in1k", "size": 64, "exact": True, "groups": False}
    fit(None, root / "photos", root / "plain", **tiny)
    return root


@pytest.fixture(scope="module")
def config(root):
    return HardenConfig(outliers=(root / "blue",), steps=80, device="cpu", groups=False)


@pytest.fixture(scope="module")
def hardened(root, config):
    return harden(root / "plain", root / "photos", root / "hard", config)


def test_labels_stay_and_both_detectors_share_one_rate(root, hardened):
    old, new = Guard.load(root / "plain"), Guard(hardened.bundle)
    photos = [photo.path for photo in hardened.dataset.calibration]
    before, after = (list(guard.predict_many(photos)) for guard in (old, new))
    assert [each.label for each in after] == [each.label for each in before]
    assert all(b.ood_score - 1e-4 <= a.ood_score for b, a in zip(before, after, strict=True))
    scores = sorted(each.ood_score for each in after)
    assert scores == pytest.approx(new.calibration.scores, abs=1e-3)
    assert np.mean([each.rejected for each in after]) <= 0.05
    assert old.bundle.fitted.isdisjoint(photo.digest for photo in hardened.dataset.calibration)
    assert hardened.proven[1] > 0.9
    assert not (root / "hard.checkpoints").exists()
    assert not any(str(root).encode() in file.read_bytes() for file in (root / "hard").iterdir())


def test_the_proof_brackets_the_attack_from_above(root, hardened, tmp_path):
    fresh = tmp_path / "fresh"
    for photo in hardened.dataset.calibration:
        (fresh / photo.path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo.path, fresh / photo.path.parent.name)
    effort = EvalConfig(attack_limit=4, radii=(2,), steps=3, restarts=0, queries=4)
    figures = {}
    for name in ("plain", "hard"):
        result = evaluate(root / name, fresh, [root / "more-blue"], ["certified"], effort)
        for family in ("strong", "certified"):
            figures[name, family] = result.figures(family, None, 2).accepted_at_5.value
    assert figures["plain", "certified"] == 1
    assert figures["hard", "strong"] <= figures["hard", "certified"] == 0


def test_a_server_never_scores_under_the_bound(root, hardened, start_server):
    spec = hardened.bundle.manifest.input
    server = start_server(bundle=root / "hard")
    for photo in sorted((root / "more-blue").iterdir())[:3]:
        answer = httpx.post(f"{server.url}/predict", files={"image": photo.read_bytes()}).json()
        bound = CertifiedScore.of_bundle(hardened.bundle).lower_bound(decode(photo, spec)[None], 2)
        assert answer["threshold"] <= bound.item() <= answer["ood_score"]


def test_a_killed_run_resumes_to_the_same_bundle(root, config, hardened, tmp_path, monkeypatch):
    save, saved = loop.save_checkpoint, []

    def save_and_die_once(path, step, *state):
        save(path, step, *state)
        saved.append(step)
        if len(saved) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "save_checkpoint", save_and_die_once)
    with pytest.raises(KeyboardInterrupt):
        harden(root / "plain", root / "photos", tmp_path / "again", config)
    again = harden(root / "plain", root / "photos", tmp_path / "again", config)
    assert saved == [32, 64, 80]
    assert again.bundle.read(CERTIFIED) == hardened.bundle.read(CERTIFIED)


def test_any_graph_can_be_hardened(root, config, tmp_path):
    toy = write_toy_bundle(tmp_path / "toy", classes=["a", "b", "c"], graph=FINITE_GRAPH)
    flat = tmp_path / "unlabelled"
    flat.mkdir()
    for photo in (root / "photos").glob("*/*"):
        shutil.copy(photo, flat / f"{photo.parent.name}-{photo.name}")
    guard = Guard(harden(toy, flat, tmp_path / "hard", config).bundle)
    assert all(each.rejected for each in guard.predict_many((root / "more-blue").iterdir()))


def test_adopted_photos_are_trained_on_and_never_set_the_threshold(root, config, tmp_path):
    shutil.copytree(root / "blue", tmp_path / "pool/blue")
    (mine := tmp_path / "pool/mine").mkdir()
    for seed in range(700, 730):
        scene(seed, tint=(230, 230, 40)).save(mine / f"{seed}.png")
    (tmp_path / "adopt.txt").write_text("a/mine")
    pool = {"outliers": (tmp_path / "pool",), "adopt_outliers": tmp_path / "adopt.txt"}
    config = replace(config, **pool, steps=2, keep_all=True, force=True)
    dataset = harden(root / "plain", root / "photos", tmp_path / "hard", config).dataset
    assert {photo.path for photo in dataset.train} >= set(mine.iterdir())
    assert all(photo.path.parent != mine for photo in dataset.calibration)


def test_a_detector_that_proves_nothing_is_not_written(root, config, tmp_path):
    (alike := tmp_path / "alike").mkdir()
    for seed in range(800, 860):
        scene(seed, tint=(190, 70, 70)).save(alike / f"{seed}.png")
    config = replace(config, outliers=(alike,), radius=32)
    with pytest.raises(LetsInTooMuchError, match="0% of your outliers would be proven"):
        harden(root / "plain", root / "photos", tmp_path / "hard", config)
    assert not (tmp_path / "hard").exists()


def test_refusals_name_their_cause(root, config, hardened, tmp_path):
    with pytest.raises(UsageError, match="hardened already"):
        harden(root / "hard", root / "photos", tmp_path / "out", config)
    with pytest.raises(UsageError, match="hardened"):
        add_class(root / "hard", root / "blue", tmp_path / "out")
    with pytest.raises(UsageError, match="include the training photos"):
        harden(root / "plain", root / "photos", tmp_path / "out", replace(config, outliers=(root,)))
    shutil.copytree(root / "photos/a", tmp_path / "part/a")
    with pytest.raises(UsageError, match=r"no photos of .?b"):
        harden(root / "plain", tmp_path / "part", tmp_path / "out", config)
    command = [sys.executable, "-m", "oodguard", "harden", root / "plain", root / "photos"]
    done = subprocess.run([*command, "-o", tmp_path / "out"], capture_output=True, text=True)
    assert "pass --outliers" in done.stderr
    assert not (tmp_path / "out").exists()
