"""Guarding a user's classifier: as a module, by name with weights, and as an ONNX file."""

import json
import os

import numpy as np
import onnx
import pytest
import timm
import torch
from pytorch_ood import detector as peer
from sklearn.metrics import roc_auc_score
from torch import nn

import oodguard_training
from oodguard import Guard
from oodguard.errors import UsageError
from oodguard.folders import find_images
from oodguard.images import InputSpec, decode
from oodguard_training.evaluate import EvalConfig
from oodguard_training.evaluate.adversarial import adversarial
from oodguard_training.evaluate.sets import ImageSet
from oodguard_training.export.editing import cpu_session
from oodguard_training.export.gradients import trace_with_gradients
from oodguard_training.export.tracing import ExportError, trace
from oodguard_training.fitting.add_class import add_class
from oodguard_training.guards.base import Stages, TorchGuard
from oodguard_training.models.normalisation import IMAGENET, Normalise
from oodguard_training.tensors import to_images
from tests.support.pictures import encode, scene, write_classes
from tests.support.processes import oodguard

SPEC = InputSpec(height=32, width=32, decoding="stretch-bilinear-1")
NOISE = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8)


def read(folder):
    paths = find_images(folder)
    labels = torch.tensor(["abc".index(path.parent.name) for path in paths])
    return np.stack([decode(path, SPEC) for path in paths]), labels


def normalised(pixels):
    return Normalise(IMAGENET)(to_images(torch.from_numpy(pixels)))


def trained(model, data, steps=40):
    pixels, labels = read(data / "train")
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(steps):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(normalised(pixels)), labels, label_smoothing=0.1)
        loss.backward()
        optimiser.step()
    return model.eval()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    counts = {f"{split}/{name}": n for split, n in [("train", 20), ("val", 16)] for name in "abc"}
    root = write_classes(tmp_path_factory.mktemp("own"), counts)
    (outliers := root.with_name("outliers")).mkdir()
    for index, pixels in enumerate(
        np.random.default_rng(1).integers(0, 256, NOISE.shape, np.uint8)
    ):
        (outliers / f"{index}.png").write_bytes(encode(pixels))
    return root


@pytest.fixture(scope="module")
def model(data):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(6, 8, 3, 2, 1), nn.ReLU(), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1)]
    return trained(nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3)), data)


def assert_guards(bundle, model, data, separates=True):
    guard, pixels = Guard.load(bundle), read(data / "val")[0]
    logits, inside = guard.engine.run(pixels)
    assert logits == pytest.approx(model(normalised(pixels)).detach().numpy(), abs=1e-4)
    if separates:
        scores = np.concatenate([inside, guard.engine.run(NOISE)[1]])
        assert roc_auc_score([0] * len(inside) + [1] * len(NOISE), scores) > 0.9
    return guard


@pytest.mark.parametrize(
    ("detector", "options"),
    [
        ("auto", {"per_class": True}),
        ("vim", {}),
        ("lid", {"outliers": True}),
        ("mahalanobis-ensemble", {}),
        ("mahalanobis-full", {"outliers": True}),
    ],
)
def test_a_module_keeps_its_predictions_and_gains_a_score(model, data, tmp_path, detector, options):
    if options.get("outliers"):
        options = {"outliers": data.with_name("outliers")}
    summary = oodguard_training.fit(
        model, data, tmp_path / "out", size=32, detector=detector, **options
    )
    guard = assert_guards(tmp_path / "out", model, data)
    assert all(photo.path.parts[-3] == "val" for photo in summary.dataset.calibration)
    assert guard.bundle.fitted.isdisjoint(photo.digest for photo in summary.dataset.calibration)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_served_odin_matches_pytorch_ood_and_refuses_new_classes(model, data, tmp_path):
    oodguard_training.fit(model, data, tmp_path / "out", size=32, detector="odin")
    guard = assert_guards(tmp_path / "out", model, data, separates=False)
    pixels = read(data / "val")[0]
    whole = nn.Sequential(Normalise(IMAGENET), model)
    moved = peer.odin_preprocessing(whole, to_images(torch.from_numpy(pixels)))
    expected = -(whole(moved) / 1000).softmax(1).amax(1)
    # The step moves the score by about 1e-5, so this tolerance would show its absence.
    assert guard.engine.run(pixels)[1] == pytest.approx(expected.detach().numpy(), abs=5e-7)
    with pytest.raises(UsageError, match="would need the old photos"):
        add_class(tmp_path / "out", data, tmp_path / "more")


class InputGradient(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers).eval().requires_grad_(False)

    def forward(self, images):
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            return torch.autograd.grad(self.layers(images).square().sum(), images)[0]


def test_gradients_in_the_graph_match_autograd_on_mobile_and_transformer_blocks():
    torch.manual_seed(0)
    module = InputGradient(
        nn.Conv2d(3, 4, 4, 3, 2),
        nn.Hardswish(),
        nn.Conv2d(4, 8, 3, 1, 2, dilation=2, groups=4),
        nn.SiLU(),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.MaxPool2d(3, 1, 1),
        nn.Flatten(2),
        timm.models.vision_transformer.Block(16, 2),
    )
    images = torch.rand(1, 3, 21, 21)
    graph = trace_with_gradients(module, {"images": images}, ["gradient"])
    [gradient] = cpu_session(graph).run(None, {"images": images.numpy()})
    assert gradient == pytest.approx(module(images).numpy(), abs=1e-4)


def test_a_gradient_that_cannot_be_exported_is_refused_by_name():
    with pytest.raises(ExportError, match=r"aten\.adaptive_max_pool2d"):
        trace_with_gradients(
            InputGradient(nn.AdaptiveMaxPool2d(3)), {"x": torch.rand(1, 3, 8, 8)}, ["y"]
        )


class ChannelsLast(nn.Module):
    def forward(self, images):
        return images.permute(0, 3, 1, 2)


@pytest.mark.parametrize("batch", [1, 2], ids=["fixed batch", "free batch"])
def test_an_onnx_file_keeps_its_predictions_and_takes_new_classes(model, data, tmp_path, batch):
    wrapped = nn.Sequential(ChannelsLast(), model, nn.Softmax(1))
    # The names are those of our own graph, to show that they cannot clash.
    onnx.save(
        trace(wrapped, {"pixels": torch.rand(batch, 32, 32, 3)}, ["features"]), tmp_path / "m.onnx"
    )
    oodguard_training.fit(tmp_path / "m.onnx", data, tmp_path / "out")
    assert_guards(tmp_path / "out", model, data)
    with pytest.raises(UsageError, match="needs gradients"):
        oodguard_training.fit(tmp_path / "m.onnx", data, tmp_path / "odin", detector="odin")
    if batch == 1:
        (tmp_path / "d").mkdir()
        for seed in range(30):
            scene(900 + seed, tint=(40, 200, 200)).save(tmp_path / "d" / f"{seed}.png")
        assert add_class(tmp_path / "out", tmp_path / "d", tmp_path / "more").new_accuracy > 0.9


def test_an_architecture_with_weights_from_the_command_line(data, tmp_path):
    torch.manual_seed(0)
    model = trained(timm.create_model("test_resnet", num_classes=3), data)
    checkpoint = {"epoch": 3, "state_dict": model.state_dict(prefix="module.")}
    torch.save(checkpoint, tmp_path / "last.pt")
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\nc\r\n\r\n")
    result = oodguard(
        *("fit", data, "-o", "out", "--classifier=timm:test_resnet", "--weights=last.pt"),
        *("--size=32", "--crop=0", "--interpolation=bilinear", "--classes=classes.txt"),
        *("--mean=0.485,0.456,0.406", "--std=0.229,0.224,0.225", "--detector=knn"),
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr
    assert_guards(tmp_path / "out", model, data, separates=False)

    result = oodguard(
        *("evaluate", "out", "--id", data / "val", "--reference", data / "train"),
        *("--family=adversarial", "--steps=2", "--json=figures.json"),
        "--report=report.html",
        cwd=tmp_path,
    )
    assert "Mahalanobis, unknown" in result.stdout, result.stderr
    assert "Mahalanobis, unknown" in (tmp_path / "report.html").read_text()
    rows = json.loads((tmp_path / "figures.json").read_text())["adversarial"]
    overshot = ["DeepFool, overshot", "CW, overshot"]
    assert [row["attack"] for row in rows] == ["FGSM", "BIM", "DeepFool", "CW", *overshot]


def test_the_adversarial_family_tells_fgsm_from_noise_and_counts_only_fooled_photos(tmp_path):
    """The label hangs on a faint grid of dots, so FGSM must draw it, which no noise does."""
    grid = (torch.arange(32)[:, None] + torch.arange(32)) % 2 * 2.0 - 1

    class Dots(TorchGuard):
        def logits(self, images):
            lead = 100 * ((images * grid).mean((1, 2, 3)) - 0.03)
            return torch.stack([-lead, lead], dim=1)

        def forward(self, images):
            return self.logits(images), -self.logits(images)[:, 1]

        def stages(self, spec):
            return Stages([], lambda images: [(images * grid).mean((2, 3))])

    write_classes(tmp_path, {"a": 60, "b": 6})  # The photos of b are misclassified as they are.
    photos, effort = ImageSet.draw("id", tmp_path, EvalConfig()), EvalConfig(steps=1)
    rows = adversarial(Dots(), SPEC, ["a", "b"], photos, photos, effort, torch.device("cpu"))
    fgsm, bim, deepfool, cw, overshot, _ = rows
    assert (fgsm.triples, bim.triples, cw.triples) == (60, 60, 0)
    assert (fgsm.auroc["mahalanobis_known"], bim.auroc["mahalanobis_unknown"]) == (1, 1)
    assert fgsm.auroc["lid_known"] > 0.95
    assert fgsm.auroc["bundle"] == 0
    assert set(cw.auroc.values()) == {None}
    assert (deepfool.triples, overshot.triples) == (60, 60)
    assert overshot.auroc["mahalanobis_known"] == 1


def test_weights_are_refused_where_they_would_be_ignored(model, data, tmp_path):
    for classifier in (model, tmp_path / "m.onnx"):
        with pytest.raises(UsageError, match="--weights goes with an architecture"):
            oodguard_training.fit(classifier, data, tmp_path / "out", weights="best.pt")


def test_a_pickle_with_code_is_never_run(data, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Trap()}, tmp_path / "model.pt")
    for classifier, options in [
        ("test_resnet", {"weights": tmp_path / "model.pt"}),
        (tmp_path / "model.pt", {}),
    ]:
        with pytest.raises(UsageError, match="never unpickled"):
            oodguard_training.fit(classifier, data, tmp_path / "out", **options)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("folder", "options", "cause"),
    [
        ("train", {}, "--calibration DIR"),
        ("", {"classes": "b,c,a"}, "class order looks wrong. Try --classes a,b,c"),
        ("", {"classes": ["a", "b", "x"]}, "differ in: c; x"),
        ("", {"mean": [0.9, 0.1, 0.1], "std": [0.2]}, "preprocessing looks wrong"),
        ("", {"layers": ["nowhere"]}, "no layer nowhere"),
    ],
)
def test_wrong_settings_stop_the_fit(model, data, tmp_path, folder, options, cause):
    with pytest.raises(UsageError, match=cause):
        oodguard_training.fit(model, data / folder, tmp_path / "out", size=32, **options)
    assert not (tmp_path / "out").exists()


def test_photos_that_the_classifier_was_trained_on_do_not_calibrate(model, data, tmp_path):
    with pytest.raises(UsageError, match="0 calibration photos"):
        oodguard_training.fit(model, data, tmp_path / "out", size=32, calibration=data / "train")
