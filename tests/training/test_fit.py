import math
import re

import numpy as np
import pytest
import torch
from torch import nn

from oodguard import Guard
from oodguard.errors import BundleError, UsageError
from oodguard.images import InputSpec, decode
from oodguard_training.export import ExportError, export_guard
from oodguard_training.fit import fit_folder
from oodguard_training.restore import restore_guard
from oodguard_training.tensors import to_images
from tests.support.pictures import scene, write_classes
from tests.support.processes import oodguard

TINY = {"backbone": "test_resnet.r160_in1k", "size": 48}
MARKUP = "<script>alert(1)"


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("fit")
    data = write_classes(root / "photos", {"train/a": 60, f"train/{MARKUP}": 60, "test/a": 10})
    (data / "train" / "a" / "torn.jpg").write_bytes(b"")
    return fit_folder(data, root / "models" / "shop", **TINY)


def test_gamma_comes_from_held_out_photos_through_the_served_graph(fitted):
    guard, dataset = Guard.load(fitted.bundle.path), fitted.dataset
    verdicts = guard.predict_many(photo.path for photo in dataset.calibration)
    scores = sorted(verdict.ood_score for verdict in verdicts)
    assert len(scores) == 24
    assert guard.calibration.threshold == pytest.approx(
        scores[math.ceil(25 * 0.95) - 1], abs=guard.manifest.score_tolerance
    )
    assert guard.bundle.fitted == {photo.digest for photo in dataset.train}
    assert guard.bundle.fitted.isdisjoint(photo.digest for photo in dataset.calibration)


def test_it_classifies_its_own_kind_and_rejects_noise(fitted):
    guard = Guard.load(fitted.bundle.path)
    assert fitted.accuracy == 1
    assert guard.predict(scene(999, tint=(190, 70, 70))).label == MARKUP
    assert guard.predict(np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)).rejected


def test_the_restored_torch_guard_agrees_with_the_graph(fitted):
    guard = Guard.load(fitted.bundle.path)
    pixels = np.stack([decode(scene(seed), guard.manifest.input) for seed in range(5)])
    restored = restore_guard(guard.bundle)(to_images(torch.from_numpy(pixels)))
    for expected, served in zip(restored, guard.engine.run(pixels), strict=True):
        assert served == pytest.approx(expected.numpy(), rel=1e-3, abs=1e-3)


def test_the_bundle_holds_no_path_and_the_report_nothing_from_outside(fitted):
    for file in fitted.bundle.path.iterdir():
        assert not re.search(rb"site-packages|oodguard_training/|pytest-", file.read_bytes())
    report = fitted.report_path.read_text()
    assert fitted.report_path.parent == fitted.bundle.path.parent
    assert "torn.jpg" in report
    assert "&lt;script&gt;" in report
    assert "<script" not in report
    assert set(re.findall(r'(?:src|href)="(\w+)', report)) == {"data"}


def test_an_existing_bundle_stops_the_job_before_any_work(fitted):
    with pytest.raises(BundleError, match="--overwrite"):
        fit_folder("no such data", fitted.bundle.path)


def test_a_misspelt_backbone_gets_a_suggestion(tmp_path):
    data = write_classes(tmp_path / "photos", {"a": 30})
    with pytest.raises(UsageError, match=r"Did you mean resnet18\.a1_in1k"):
        fit_folder(data, tmp_path / "out", backbone="resnet18.a1_in1kk")
    assert not (tmp_path / "out").exists()


def test_one_class_in_half_precision_from_the_command_line(tmp_path):
    write_classes(tmp_path / "photos", {"only": 40})
    options = [f"--{name}={value}" for name, value in TINY.items()]
    result = oodguard("fit", "photos", "-o", ".//one/", *options, "--half", cwd=tmp_path)
    assert "Report" in result.stdout, result.stderr
    verdict = Guard.load(tmp_path / "one").predict(scene(5))
    assert (verdict.label, verdict.confidence, verdict.model) == ("only", 1, "one")


def test_a_graph_whose_score_depends_on_the_batch_is_refused():
    class Leaky(nn.Module):
        def forward(self, images):
            means = images.mean((2, 3))
            return means, (means - means.mean()).sum(1)

    samples = np.stack([np.asarray(scene(seed, (8, 8))) for seed in range(7)])
    with pytest.raises(ExportError, match="score differs"):
        export_guard(Leaky(), InputSpec(height=8, width=8), samples, half=False)


def test_real_photos_with_the_fast_preset(real_photos, tmp_path):
    summary = fit_folder(real_photos / "clothing", tmp_path / "clothes", preset="fast")
    assert summary.accuracy > 0.8
    assert summary.test_reject_rate < 0.12
    flowers = Guard.load(summary.bundle.path).predict_many(real_photos.glob("flowers/*/*.jpg"))
    assert np.mean([verdict.rejected for verdict in flowers]) >= 0.98
