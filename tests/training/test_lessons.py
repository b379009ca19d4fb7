"""`fit --outliers` with a handful of photos, and what other jobs make of its lesson."""

import numpy as np
import pytest
import torch

from oodguard import Guard
from oodguard.images import decode
from oodguard_training import fit
from oodguard_training.evaluate.target import build_target
from oodguard_training.fitting.add_class import add_class
from oodguard_training.tensors import to_images
from tests.support.pictures import scene, write_classes

ORANGE, BLUE = (190, 125, 70), (40, 40, 230)


def write_scenes(folder, tint, seeds):
    folder.mkdir()
    for seed in seeds:
        scene(seed, tint=tint).save(folder / f"{seed}.png")
    return folder


def rejected(guard, tint):
    images = (scene(seed, tint=tint) for seed in range(900, 940))
    return np.mean([verdict.rejected for verdict in guard.predict_many(images)])


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("lesson")
    data = write_classes(root / "photos", {"a": 110, "b": 110})
    outliers = write_scenes(root / "orange", ORANGE, range(500, 506))
    tiny = {"backbone": "test_resnet.r160_in1k", "size": 64, "exact": True, "groups": False}
    return fit(None, data, root / "shop", outliers=outliers, **tiny)


def test_a_handful_of_outliers_is_a_lesson(fitted):
    guard = Guard(fitted.bundle)
    verdicts = guard.predict_many(photo.path for photo in fitted.dataset.calibration)
    scores = [verdict.ood_score for verdict in verdicts]
    assert sorted(scores) == pytest.approx(guard.calibration.scores, abs=0.05)
    assert scores == pytest.approx(fitted.scores, abs=0.05)
    taught, guard.calibration = rejected(guard, ORANGE), guard.calibration.untaught()
    assert 1 - taught <= (1 - rejected(guard, ORANGE)) / 2


def test_attacks_aim_at_the_taught_score(fitted):
    guard, photos = Guard(fitted.bundle), [scene(seed, tint=ORANGE) for seed in range(4)]
    target = build_target(guard, torch.device("cpu"), None, gradients=True)
    images = to_images(
        torch.from_numpy(np.stack([decode(p, guard.manifest.input) for p in photos]))
    )
    served = [verdict.ood_score for verdict in guard.predict_many(photos)]
    assert target.served(images).tolist() == pytest.approx(served, abs=0.01)
    assert target.differentiable(images).tolist() == pytest.approx(served, abs=0.05)


def test_an_added_class_keeps_the_lesson_unless_it_is_the_taught_kind(fitted, tmp_path):
    blue = write_scenes(tmp_path / "blue", BLUE, range(600, 660))
    more = Guard(add_class(fitted.bundle.path, blue, tmp_path / "more").bundle)
    assert more.calibration.lessons == fitted.bundle.calibration.lessons
    assert rejected(more, BLUE) < 0.2 < 0.7 < rejected(more, ORANGE)

    orange = write_scenes(tmp_path / "orange", ORANGE, range(700, 760))
    addition = add_class(tmp_path / "more", orange, tmp_path / "most")
    assert len(addition.dropped_examples) >= 5
    assert rejected(Guard(addition.bundle), ORANGE) < 0.3
