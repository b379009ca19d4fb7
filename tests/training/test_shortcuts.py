"""Faster graphs: each against torch or a worked example, and the trial that lets them in."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import timm
import torch
from onnx import numpy_helper
from torch.nn import functional

from oodguard import Guard
from oodguard.bundle.files import CUDA_HALF, MODEL
from oodguard.images import InputSpec, decode
from oodguard.runtime.engine import Engine
from oodguard.runtime.variants import probe_fault
from oodguard_training import caching, fit
from oodguard_training.data import read_dataset
from oodguard_training.fitting import trial
from oodguard_training.fitting.add_class import add_class
from oodguard_training.fitting.job import fastest_extractor
from oodguard_training.fitting.options import FitOptions
from oodguard_training.fitting.trial import ALLOWED_LOSS, MOST_BLUR, blur, losses
from oodguard_training.graphs.precision import in_half
from oodguard_training.networks.extraction import Extractor
from oodguard_training.networks.merging import is_plain_transformer, merge
from oodguard_training.networks.preprocessing import IMAGENET
from oodguard_training.networks.shortcuts import faster_trunks
from oodguard_training.networks.sources import Backbone
from oodguard_training.networks.tapped import tap, torch_trunk
from oodguard_training.progress import Stopwatch
from oodguard_training.restore import restore_guard
from oodguard_training.tensors import to_images
from tests.support.pictures import scene, write_classes

SPEC = InputSpec(height=64, width=64)
PIXELS = np.stack([decode(scene(seed), SPEC) for seed in range(8)])
VIT = {"preset": "balanced", "size": 112, "detector": "mahalanobis"}


def trunk_of(model, rule=IMAGENET):
    network = tap(model, rule, SPEC, "detail", is_classifier=False)
    recipe = {"name": "unused"}
    return torch_trunk(network, SPEC, PIXELS, is_classifier=False, model_recipe=recipe)


def in_torch(trunk):
    return trunk.network(to_images(torch.from_numpy(PIXELS)))


def in_one_batch(trunk):
    extract = Extractor(trunk, "cpu")
    extract.engine.max_batch = len(PIXELS)
    return extract([PIXELS])


def small_transformer(**options):
    torch.manual_seed(0)
    shape = {"img_size": 64, "patch_size": 8, "embed_dim": 64, "depth": 6, "num_heads": 2}
    model = timm.models.VisionTransformer(**shape, num_classes=0, **options)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model


@pytest.fixture(scope="module")
def transformers():
    exact = trunk_of(small_transformer(init_values=0.5))
    return exact, *faster_trunks(exact, PIXELS)


@pytest.mark.parametrize("options", [{"init_values": 0.5}, {"qkv_bias": False, "bgr": True}])
def test_the_written_transformer_computes_what_timm_does(options):
    rule = replace(IMAGENET, bgr=options.pop("bgr", False))
    trunk = trunk_of(small_transformer(**options), rule)
    assert "MultiHeadAttention" in {node.op_type for node in trunk.graph.graph.node}
    assert in_one_batch(trunk) == pytest.approx(in_torch(trunk), abs=1e-4)


@pytest.mark.parametrize("options", [{"global_pool": "avg"}, {"reg_tokens": 2}, {"qk_norm": True}])
def test_other_transformers_are_left_to_the_tracer(options):
    assert not is_plain_transformer(small_transformer(**options))


def test_merging_averages_the_likest_pair_by_size():
    tokens = torch.tensor([[[1.0, 0], [1, 0.1], [4, 0], [-1, 1], [0, 1]]])
    merged, sizes = merge(tokens, torch.tensor([[1.0, 3, 1, 1, 1]])[..., None], 1)
    assert merged[0] == pytest.approx(torch.tensor([[1, 0], [-1, 1], [1.75, 0.075], [0, 1]]))
    assert sizes.flatten().tolist() == [1, 1, 4, 1]


def test_shortcuts_stay_close_to_their_torch_twins_in_every_precision(transformers):
    assert [trunk.shortcuts for trunk in transformers[1:]] == [
        ("24 tokens merged", "int8"),
        ("16 tokens merged", "int8"),
        ("int8",),
    ]
    for trunk in transformers[1:]:
        for graph in (trunk.graph, trunk.twin, in_half(trunk.twin)):
            rows = in_one_batch(replace(trunk, graph=graph))
            assert functional.cosine_similarity(rows, in_torch(trunk)).min() > 0.995


def test_an_integer_graph_gives_an_image_the_same_features_in_any_batch(transformers):
    trunk = transformers[1]
    assert Extractor(trunk, "cpu")(PIXELS[:, None]) == pytest.approx(in_one_batch(trunk), abs=1e-5)


def test_dense_convolutions_get_int8_and_depthwise_ones_do_not():
    torch.manual_seed(0)
    [fast] = faster_trunks(trunk_of(timm.create_model("resnet10t", num_classes=0)), PIXELS)
    assert "QuantizeLinear" in {node.op_type for node in fast.graph.graph.node}
    assert functional.cosine_similarity(in_one_batch(fast), in_torch(fast)).min() > 0.99
    mobile = trunk_of(timm.create_model("test_efficientnet", num_classes=0))
    assert not list(faster_trunks(mobile, PIXELS))


@pytest.mark.parametrize("seed", range(5))
def test_the_trial_tells_harm_from_luck(seed):
    torch.manual_seed(seed)
    labels = torch.arange(128) % 8
    signal, noise = 0.4 * torch.randn(8, 64)[labels], torch.randn(128, 64)
    exact = signal + noise
    assert losses(exact, exact + 0.05 * torch.randn(128, 64), labels).max() <= ALLOWED_LOSS
    assert losses(exact, exact + 0.5 * torch.randn(128, 64), labels).max() > ALLOWED_LOSS
    assert losses(exact, 0.7 * signal + noise, labels).max() > ALLOWED_LOSS


def test_the_trial_sees_drowned_detail_where_the_classes_stay_apart():
    torch.manual_seed(0)
    labels = torch.arange(128) % 4
    exact = torch.randn(4, 64)[labels] + 0.02 * torch.randn(128, 64)
    noisy = exact + 0.05 * torch.randn(128, 64)
    assert losses(exact, noisy, labels).max() <= ALLOWED_LOSS
    assert blur(exact, noisy) > MOST_BLUR > blur(exact, exact + 0.005 * torch.randn(128, 64))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), {"a": 32, "b": 32})


@pytest.fixture(scope="module")
def fitted(photos, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial, "ALLOWED_LOSS", 1)
        return fit(None, photos, tmp_path_factory.mktemp("models") / "quick", **VIT)


def test_gamma_is_calibrated_on_the_integer_graph_that_ships(fitted):
    guard = Guard.load(fitted.bundle.path, "cpu")
    assert "int8" in fitted.shortcuts
    scores = [guard.predict(photo.path).ood_score for photo in fitted.dataset.calibration]
    assert sorted(scores) == pytest.approx(guard.calibration.scores, rel=1e-4)


def test_the_half_precision_variant_passes_the_probes_and_keeps_the_tolerance(fitted, tmp_path):
    (more := tmp_path / "yellow").mkdir()
    for seed in range(25):
        scene(1000 + seed, tint=(250, 250, 0)).save(more / f"{seed}.png")
    for bundle in (fitted.bundle, add_class(fitted.bundle.path, more, tmp_path / "new").bundle):
        manifest = bundle.manifest
        half = Engine(bundle.read(CUDA_HALF), manifest.input, "cpu")
        assert probe_fault(half, bundle) is None
        pixels = np.stack([photo.read(manifest.input) for photo in fitted.dataset.calibration])
        served = Guard(bundle, "cpu").engine.run(pixels)[1]
        assert np.median(np.abs(half.run(pixels)[1] - served)) < manifest.score_tolerance


def test_the_probes_notice_integer_products_that_go_wrong(fitted):
    model = onnx.load_from_string(fitted.bundle.read(MODEL))
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8:
            saturated = numpy_helper.to_array(tensor).clip(-24, 24)
            tensor.CopyFrom(numpy_helper.from_array(saturated, tensor.name))
    engine = Engine(model.SerializeToString(), fitted.bundle.manifest.input, "cpu")
    assert "a probe" in probe_fault(engine, fitted.bundle)


def test_the_restored_guard_merges_tokens_as_the_graph_does(fitted):
    network = restore_guard(fitted.bundle).network
    assert f"{sum(network.merging)} tokens merged" in fitted.shortcuts


def test_a_second_fit_reuses_the_features(fitted, photos, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(trial, "ALLOWED_LOSS", 1)
    again = fit(None, photos, tmp_path / "again", **VIT | {"detector": "knn"})
    assert again.shortcuts == fitted.shortcuts
    assert "to do" not in capsys.readouterr().err.partition("Exporting")[2]


@pytest.mark.parametrize(("allowed", "exact"), [(-1, False), (1, True)])
def test_a_loss_or_exact_keeps_shortcuts_out(photos, tmp_path, monkeypatch, allowed, exact):
    monkeypatch.setattr(trial, "ALLOWED_LOSS", allowed)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = Backbone(FitOptions(size=42, exact=exact, cache=False))
    train = read_dataset(photos, source.spec).train
    extract = fastest_extractor(source, train, Stopwatch())
    assert extract.photos(train, "Features").shape == (len(train), 768)
    assert not extract.trunk.shortcuts
    assert not (tmp_path / "cache").exists()


def test_the_cache_survives_damage_and_stays_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "LARGEST_CACHE_BYTES", 10_000)
    (tmp_path / "first.features").write_bytes(b"cut short")
    for key in ("first", "second", "third"):
        cache = caching.FeatureCache(tmp_path, key)
        cache.rows[2**64 - 1] = torch.arange(1000.0)
        cache.save()
    assert caching.FeatureCache(tmp_path, "third").rows[2**64 - 1].tolist() == list(range(1000))
    assert len(list(tmp_path.iterdir())) == 2
