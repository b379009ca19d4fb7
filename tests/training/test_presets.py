"""The preset `max`: two transformers as one backbone, mostly with small stand-ins for them."""

from dataclasses import asdict, replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.nn import functional

from oodguard import Guard
from oodguard.bundle.files import CUDA_HALF
from oodguard.errors import UsageError
from oodguard.folders import find_images
from oodguard.images import InputSpec, decode
from oodguard.runtime.engine import Engine
from oodguard_training import fit
from oodguard_training.data.photos import pixels_of
from oodguard_training.fitting.add_class import add_class
from oodguard_training.fitting.backbones import Backbone
from oodguard_training.fitting.config import FitConfig
from oodguard_training.fitting.extraction import FeatureRunner
from oodguard_training.fitting.shortcuts import faster_extractors
from oodguard_training.guards.weights import restore_guard
from oodguard_training.models import ensemble
from oodguard_training.models.ensemble import Readout
from oodguard_training.tensors import to_images
from tests.support.pictures import scene, write_classes

NAME = "siglip2-dinov2"
SIGLIP, DINO = ensemble.ENSEMBLES[NAME]
SMALL = (
    replace(
        SIGLIP, patch=8, open_clip=None, readouts=[Readout("own", 64, [3]), Readout("mean", 64)]
    ),
    replace(DINO, patch=6, readouts=[Readout("own", 32)]),
)
SPEC = InputSpec(height=64, width=64)
PIXELS = np.stack([decode(scene(seed), SPEC) for seed in range(6)])
IMAGES = to_images(torch.from_numpy(PIXELS))


def small_network(library, name, size, class_count, pretrained):
    torch.manual_seed(int(pretrained))
    kind = {"patch_size": 8, "class_token": False, "global_pool": "map"}
    kind = kind if name == SIGLIP.name else {"patch_size": 6, "init_values": 0.5}
    model = timm.models.VisionTransformer(
        size, embed_dim=64, depth=6, num_heads=2, num_classes=0, **kind
    )
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setitem(ensemble.ENSEMBLES, NAME, SMALL)
    monkeypatch.setattr(ensemble, "create_model", small_network)


def test_each_branch_gets_its_own_size_and_normalisation(small):
    model = ensemble.create_ensemble([asdict(member) for member in SMALL], (64, 96)).eval()
    first, second = (branch.model for branch in model.branches)
    images = torch.rand(2, 3, 64, 96)
    shrunk = functional.interpolate(images, (48, 72), mode="bicubic", antialias=True)
    mean, std = (
        torch.tensor(each)[:, None, None]
        for each in (timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    )
    with torch.no_grad():
        parts = [
            first(2 * images - 1)[:, torch.arange(64) != 3],
            first.forward_features(2 * images - 1).mean(1),
            second((shrunk - mean) / std)[:, :32],
        ]
        wanted = torch.cat([functional.layer_norm(part, part.shape[1:]) for part in parts], 1)
        assert model(images) == pytest.approx(wanted, abs=1e-4)


def test_the_written_graph_matches_torch_with_and_without_merging(small):
    exact = Backbone(FitConfig(preset="max", size=64)).extractor("detail", PIXELS)
    assert "MultiHeadAttention" in {node.op_type for node in exact.graph.graph.node}
    assert FeatureRunner(exact, "cpu")([PIXELS]) == pytest.approx(exact.network(IMAGES), abs=1e-3)
    fastest = next(faster_extractors(exact, PIXELS))
    assert fastest.shortcuts == ("49 tokens merged", "int8")
    rows = FeatureRunner(replace(fastest, graph=fastest.float_graph), "cpu")([PIXELS])
    assert functional.cosine_similarity(rows, fastest.network(IMAGES)).min() > 0.999


@pytest.mark.parametrize("options", [{}, {"exact": True, "half": True}])
def test_a_bundle_takes_new_classes_and_is_restored_from_its_own_recipe(
    small, options, tmp_path, monkeypatch
):
    photos = write_classes(tmp_path / "photos", {"a": 32, "b": 32})
    fitted = fit(None, photos, tmp_path / "max", preset="max", size=64, **options)
    assert ("int8" in fitted.shortcuts) == (not options)
    monkeypatch.delitem(ensemble.ENSEMBLES, NAME)
    (more := tmp_path / "yellow").mkdir()
    for seed in range(25):
        scene(1000 + seed, tint=(250, 250, 0)).save(more / f"{seed}.png")
    bundle = add_class(fitted.bundle.path, more, tmp_path / "added").bundle
    guard = Guard(bundle, "cpu")
    assert guard.predict(scene(2000, tint=(250, 250, 0))).label == "yellow"

    pixels = pixels_of(fitted.dataset.calibration, bundle.manifest.input)
    images = to_images(torch.from_numpy(pixels)).requires_grad_()
    scores = restore_guard(bundle)(images)[1]
    served = guard.engine.run(pixels)[1]
    assert np.median(np.abs(scores.detach().numpy() - served)) < 0.2 * served.std()
    assert torch.autograd.grad(scores.sum(), images)[0].abs().sum((1, 2, 3)).min() > 0
    if not options:
        in_half = Engine(bundle.read(CUDA_HALF), SPEC, "cpu").run(pixels)[1]
        assert np.median(np.abs(in_half - served)) < 0.2 * served.std()


def test_a_normalisation_of_the_users_is_refused():
    with pytest.raises(UsageError, match="normalises its own input"):
        Backbone(FitConfig(preset="max", mean=[0.5]))


def test_the_real_features_have_no_large_common_component(real_photos):
    folders = (real_photos / "clothing/test/shoes", real_photos / "flowers")
    files = [file for folder in folders for file in find_images(folder)[:2]]
    pixels = np.stack([Image.open(file).convert("RGB").resize((224, 224)) for file in files])
    with torch.no_grad():
        rows = Backbone(FitConfig(preset="max")).model.eval()(to_images(torch.from_numpy(pixels)))
    cosines = functional.normalize(rows) @ functional.normalize(rows).T
    assert cosines[:2, 2:].max() < 0.2 < min(cosines[0, 1], cosines[2, 3])
