import math
import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from oodguard import Guard
from oodguard.bundle.files import FEATURES
from oodguard.errors import BundleError, UsageError
from oodguard.images import InputSpec, decode, pixel_digest
from oodguard_training import fit
from oodguard_training.detectors.gaussians import Gaussians
from oodguard_training.export import export_guard
from oodguard_training.fitting.add_class import add_class
from oodguard_training.fitting.memory import Memory
from oodguard_training.graphs.tracing import ExportError
from oodguard_training.restore import restore_guard
from oodguard_training.tensors import to_images
from tests.support.pictures import scene, write_classes
from tests.support.processes import oodguard

TINY = {"backbone": "test_resnet.r160_in1k", "size": 48}
MARKUP = "<script>alert(1)"


def speckle(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (48, 48, 3), np.uint8))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("fit")
    data = write_classes(
        root / "photos", {"train/a": 40, "train/b": 40, f"train/{MARKUP}": 40, "test/a": 10}
    )
    (data / "train" / "a" / "torn.jpg").write_bytes(b"")
    return fit(None, data, root / "models" / "shop", interpolation="bicubic", **TINY)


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
    assert guard.predict(speckle(0)).rejected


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
    assert "could pass for" in report
    assert "&lt;script&gt;" in report
    assert "<script" not in report
    assert set(re.findall(r'(?:src|href)="(\w+)', report)) == {"data"}


def test_a_class_is_added_with_the_statistics_of_a_full_refit(fitted, tmp_path):
    for seed in range(40):
        (tmp_path / "speckle").mkdir(exist_ok=True)
        speckle(seed).save(tmp_path / "speckle" / f"{seed}.png")
    fresh = [speckle(100 + seed) for seed in range(30)]
    before = Guard.load(fitted.bundle.path)
    assert np.mean([verdict.rejected for verdict in before.predict_many(fresh)]) > 0.5

    result = oodguard(
        "add-class", fitted.bundle.path, tmp_path / "speckle", "-o", tmp_path / "more"
    )
    assert "New classes" in result.stdout, result.stderr
    after = Guard.load(tmp_path / "more")
    verdicts = list(after.predict_many(fresh))
    assert np.mean([v.label == "speckle" and not v.rejected for v in verdicts]) > 0.8
    rescored = [v.ood_score for v in after.predict_many(p.path for p in fitted.dataset.calibration)]
    tolerance = after.manifest.score_tolerance
    assert sorted(rescored) == pytest.approx(after.calibration.scores, abs=tolerance)

    spec, twin = after.manifest.input, restore_guard(after.bundle)
    new = [decode(path, spec) for path in (tmp_path / "speckle").iterdir()]
    new = [pixels for pixels in new if pixel_digest(pixels) in after.bundle.fitted]
    pixels = np.stack([decode(photo.path, spec) for photo in fitted.dataset.train] + new)
    labels = torch.tensor([photo.label for photo in fitted.dataset.train] + [3] * len(new))
    final = twin.see(to_images(torch.from_numpy(pixels))).layers[-1]
    refit = Gaussians.of(nn.functional.normalize(final), labels)
    stored = Memory.from_file(after.bundle.read(FEATURES), twin.judge.widths).summary.gaussians
    assert torch.allclose(stored.means, refit.means, atol=1e-5)
    assert torch.allclose(stored.shrunk_covariance(), refit.shrunk_covariance(), atol=1e-7)

    with pytest.raises(UsageError, match="already has these classes: speckle"):
        add_class(tmp_path / "more", tmp_path / "speckle", tmp_path / "again")
    (few := tmp_path / "few").mkdir()
    scene(7000).save(few / "only.png")
    with pytest.raises(UsageError, match="at least 22 are needed"):
        add_class(fitted.bundle.path, few, tmp_path / "again")


def test_an_existing_bundle_stops_the_job_before_any_work(fitted):
    with pytest.raises(BundleError, match="--overwrite"):
        fit(None, "no such data", fitted.bundle.path)


def test_a_misspelt_backbone_gets_a_suggestion(tmp_path):
    data = write_classes(tmp_path / "photos", {"a": 30})
    with pytest.raises(UsageError, match=r"Did you mean resnet18\.a1_in1k"):
        fit(None, data, tmp_path / "out", backbone="resnet18.a1_in1kk")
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
    summary = fit(None, real_photos / "clothing", tmp_path / "clothes", preset="fast")
    assert summary.accuracy > 0.8
    assert summary.test_reject_rate < 0.12
    flowers = Guard.load(summary.bundle.path).predict_many(real_photos.glob("flowers/*/*.jpg"))
    assert np.mean([verdict.rejected for verdict in flowers]) >= 0.98
