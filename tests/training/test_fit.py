import inspect
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load, save
from torch import nn

from oodguard import Guard
from oodguard.bundle.files import FEATURES, WEIGHTS, checksum
from oodguard.errors import BundleError, UsageError
from oodguard.images import InputSpec, decode
from oodguard_training import fit
from oodguard_training.export.guard import export_guard
from oodguard_training.export.tracing import ExportError
from oodguard_training.fitting.add_class import add_class
from oodguard_training.guards.weights import restore_guard, weights_file
from oodguard_training.tensors import to_images
from tests.support.pictures import scene, write_classes
from tests.support.processes import oodguard

TINY = {"backbone": "test_resnet.r160_in1k", "size": 64}
YELLOW = (250, 250, 0)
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
    return fit(None, data, root / "models" / "shop", interpolation="bicubic", groups=False, **TINY)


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


def test_weights_under_the_first_releases_keys_restore_with_its_offsets(fitted, tmp_path):
    stored = load(fitted.bundle.read(WEIGHTS))
    assert {"judge.head.weight", "judge.detector.members.process.claims"} < set(stored)
    assert "judge.detector.members.process.sharpness" in stored
    stored |= {
        "judge.levels.levels": torch.ones(3),
        "judge.allowances.membership": torch.ones(1, 3),
        "judge.allowances.slope": torch.tensor(1.0),
        "judge.allowances.allowances": torch.tensor([0.5]),
    }
    manifest = fitted.bundle.manifest.model_copy(deep=True)
    manifest.architecture.arguments["judge"] |= {"levels": True, "allowances": True}
    manifest.checksums[WEIGHTS] = checksum(save(stored))
    (tmp_path / WEIGHTS).write_bytes(save(stored))
    earlier, images = (
        replace(fitted.bundle, path=tmp_path, manifest=manifest),
        torch.rand(2, 3, 64, 64),
    )
    expected = restore_guard(fitted.bundle)(images)[1] - 1.5
    assert restore_guard(earlier)(images)[1] == pytest.approx(expected, abs=1e-4)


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


def test_a_class_is_added_and_old_answers_stay(fitted, tmp_path):
    for seed in range(40):
        (tmp_path / "yellow").mkdir(exist_ok=True)
        scene(500 + seed, tint=YELLOW).save(tmp_path / "yellow" / f"{seed}.png")
    fresh = [scene(600 + seed, tint=YELLOW) for seed in range(30)]
    before = Guard.load(fitted.bundle.path)
    assert np.mean([verdict.rejected for verdict in before.predict_many(fresh)]) > 0.5

    result = oodguard("add-class", fitted.bundle.path, tmp_path / "yellow", "-o", tmp_path / "more")
    assert "New classes" in result.stdout, result.stderr
    after = Guard.load(tmp_path / "more")
    verdicts = list(after.predict_many(fresh))
    assert np.mean([v.label == "yellow" and not v.rejected for v in verdicts]) > 0.8
    old = [photo.path for photo in fitted.dataset.calibration]
    for was, now in zip(before.predict_many(old), after.predict_many(old), strict=True):
        assert (now.label, now.threshold) == (was.label, was.threshold)
        assert (now.ood_score, now.confidence) == pytest.approx(
            (was.ood_score, was.confidence), abs=0.02
        )
    counts = after.manifest.calibration.class_counts
    assert (counts[:3], counts[3]) == (before.manifest.calibration.class_counts, 10)

    pixels = np.stack([decode(image, after.manifest.input) for image in [*fresh[:3], *old[:3]]])
    restored = restore_guard(after.bundle)(to_images(torch.from_numpy(pixels)))
    for expected, served in zip(restored, after.engine.run(pixels), strict=True):
        assert served == pytest.approx(expected.numpy(), rel=1e-3, abs=1e-2)

    with pytest.raises(UsageError, match="already has these classes: yellow"):
        add_class(tmp_path / "more", tmp_path / "yellow", tmp_path / "again")
    (few := tmp_path / "few").mkdir()
    scene(7000).save(few / "only.png")
    with pytest.raises(UsageError, match=r"few has 1 .* at least 19 are needed"):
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
    more = ["--half", "--serving-only", "--confidence=0.7", "--no-groups"]
    result = oodguard("fit", "photos", "-o", ".//one/", *options, *more, cwd=tmp_path)
    assert "Report" in result.stdout, result.stderr
    assert "ccuracy" not in result.stdout + (tmp_path / "one.report.html").read_text()
    guard = Guard.load(tmp_path / "one")
    assert (guard.calibration.confidence, len(guard.calibration.scores)) == (0.7, 24)
    assert not any(map(guard.bundle.has, (WEIGHTS, FEATURES)))
    verdict = Guard.load(tmp_path / "one").predict(scene(5))
    assert (verdict.label, verdict.confidence, verdict.model) == ("only", 1, "one")


def test_a_gradient_step_is_taken_for_the_final_layer_alone(tmp_path):
    data = write_classes(tmp_path / "photos", {"a": 30, "b": 30})
    summary = fit(None, data, tmp_path / "out", detector="mahalanobis-preprocessed", **TINY)
    guard, network = Guard.load(tmp_path / "out"), restore_guard(summary.bundle)
    detector = network.scoring_head.detector
    assert (len(network.scoring_head.widths), len(detector.by_layer)) == (2, 1)

    def distance(images):
        return detector.by_layer[0](network.features(images).layers[-1])

    pixels = np.stack([decode(image, guard.manifest.input) for image in (scene(7), speckle(0))])
    images = to_images(torch.from_numpy(pixels)).requires_grad_()
    (gradient,) = torch.autograd.grad(distance(images).sum(), images)
    expected = distance(images.detach() - detector.step * gradient.sign())
    assert guard.engine.run(pixels)[1] == pytest.approx(expected.numpy(), rel=0.01)
    assert guard.predict(speckle(0)).rejected


def test_a_weight_too_large_for_half_precision_keeps_its_own():
    tensors = {"large": torch.full((2, 2), 1e6), "small": torch.ones(2, 2)}
    stored = load(weights_file(tensors, half=True))
    assert (stored["large"].max(), stored["small"].dtype) == (1e6, torch.float16)


def test_fit_shows_its_options_and_checks_them(tmp_path):
    assert inspect.signature(fit).parameters["preset"].default == "best"
    with pytest.raises(TypeError, match="presett"):
        fit(None, "photos", tmp_path / "out", presett="fast")
    with pytest.raises(UsageError, match="--size must be at least 8"):
        fit(None, "photos", tmp_path / "out", size=4)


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
