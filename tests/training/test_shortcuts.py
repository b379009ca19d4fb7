"""Faster graphs: each against torch or a worked example, and the trial that lets them in."""

from dataclasses import replace
from types import SimpleNamespace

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
from oodguard_training import fit
from oodguard_training.bundling import variants
from oodguard_training.data import feature_cache as caching
from oodguard_training.data.dataset import read_dataset
from oodguard_training.data.photos import pixels_of
from oodguard_training.export.optimize import precision
from oodguard_training.export.optimize.precision import in_half, products_in_int8
from oodguard_training.export.optimize.token_merging import is_plain_transformer, merge
from oodguard_training.fitting import trial
from oodguard_training.fitting.add_class import add_class
from oodguard_training.fitting.backbones import Backbone
from oodguard_training.fitting.config import FitConfig
from oodguard_training.fitting.extraction import FeatureRunner
from oodguard_training.fitting.run import fastest_runner
from oodguard_training.fitting.shortcuts import faster_extractors
from oodguard_training.fitting.trial import ALLOWED_LOSS, MOST_DISPLACEMENT, displacement, losses
from oodguard_training.guards.weights import restore_guard
from oodguard_training.models.extractor import export_extractor
from oodguard_training.models.hooks import tap
from oodguard_training.models.normalisation import IMAGENET
from oodguard_training.progress import Stopwatch
from oodguard_training.tensors import to_images
from tests.support.pictures import scene, write_classes

SPEC = InputSpec(height=64, width=64)
PIXELS = np.stack([decode(scene(seed), SPEC) for seed in range(8)])
VIT = {"preset": "balanced", "size": 112, "detector": "mahalanobis"}


def extractor_of(model, rule=IMAGENET):
    network = tap(model, rule, SPEC, "detail", is_classifier=False)
    recipe = {"name": "unused"}
    return export_extractor(network, SPEC, PIXELS, is_classifier=False, model_recipe=recipe)


def in_torch(extractor):
    return extractor.network(to_images(torch.from_numpy(PIXELS)))


def in_one_batch(extractor):
    runner = FeatureRunner(extractor, "cpu")
    runner.engine.max_batch = len(PIXELS)
    return runner([PIXELS])


def small_transformer(**options):
    torch.manual_seed(0)
    shape = {"img_size": 64, "patch_size": 8, "embed_dim": 64, "depth": 6, "num_heads": 2}
    model = timm.models.VisionTransformer(**shape, num_classes=0, **options)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model


@pytest.fixture(scope="module")
def transformers():
    exact = extractor_of(small_transformer(init_values=0.5))
    return exact, *faster_extractors(exact, PIXELS)


@pytest.mark.parametrize(
    "options",
    [
        {"init_values": 0.5},
        {"qkv_bias": False, "bgr": True},
        {"class_token": False, "global_pool": "map"},
    ],
)
def test_the_written_transformer_computes_what_timm_does(options):
    rule = replace(IMAGENET, bgr=options.pop("bgr", False))
    extractor = extractor_of(small_transformer(**options), rule)
    assert "MultiHeadAttention" in {node.op_type for node in extractor.graph.graph.node}
    assert in_one_batch(extractor) == pytest.approx(in_torch(extractor), abs=1e-4)


@pytest.mark.parametrize("options", [{"global_pool": "avg"}, {"reg_tokens": 2}, {"qk_norm": True}])
def test_other_transformers_are_left_to_the_tracer(options):
    assert not is_plain_transformer(small_transformer(**options))


def test_merging_averages_the_likest_pair_by_size():
    tokens = torch.tensor([[[1.0, 0], [1, 0.1], [4, 0], [-1, 1], [0, 1]]])
    merged, sizes = merge(tokens, torch.tensor([[1.0, 3, 1, 1, 1]])[..., None], 1)
    assert merged[0] == pytest.approx(torch.tensor([[1, 0], [-1, 1], [1.75, 0.075], [0, 1]]))
    assert sizes.flatten().tolist() == [1, 1, 4, 1]


def test_shortcuts_stay_close_to_their_torch_twins_in_every_precision(transformers):
    assert [extractor.shortcuts for extractor in transformers[1:]] == [
        ("25 tokens merged", "int8"),
        ("17 tokens merged", "int8"),
        ("int8",),
    ]
    for extractor in transformers[1:]:
        for graph in (extractor.graph, extractor.float_graph, in_half(extractor.float_graph)):
            rows = in_one_batch(replace(extractor, graph=graph))
            assert functional.cosine_similarity(rows, in_torch(extractor)).min() > 0.995


def test_an_integer_graph_gives_an_image_the_same_features_in_any_batch(transformers):
    extractor = transformers[1]
    assert FeatureRunner(extractor, "cpu")(PIXELS[:, None]) == pytest.approx(
        in_one_batch(extractor), abs=1e-5
    )


def test_a_channel_of_huge_range_costs_the_others_little_precision(monkeypatch):
    model = small_transformer()
    for block in model.blocks:
        block.mlp.fc1.weight.data[7] *= 3000
        block.mlp.fc2.weight.data[:, 7] /= 3000
    exact = extractor_of(model)

    def error(extractor):
        rounded = replace(extractor, graph=products_in_int8(extractor.graph, PIXELS)[0])
        return (in_one_batch(rounded) - in_torch(extractor)).norm() / in_torch(extractor).norm()

    set_apart, with_no_such_channel = error(exact), error(extractor_of(small_transformer()))
    monkeypatch.setattr(precision, "OUTLYING_FACTOR", np.inf)
    assert set_apart < 2 * with_no_such_channel < error(exact)


def test_dense_convolutions_get_int8_and_depthwise_ones_do_not():
    torch.manual_seed(0)
    [fast] = faster_extractors(extractor_of(timm.create_model("resnet10t", num_classes=0)), PIXELS)
    assert "QuantizeLinear" in {node.op_type for node in fast.graph.graph.node}
    assert functional.cosine_similarity(in_one_batch(fast), in_torch(fast)).min() > 0.99
    mobile = extractor_of(timm.create_model("test_efficientnet", num_classes=0))
    assert not list(faster_extractors(mobile, PIXELS))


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
    assert (
        displacement(exact, noisy)
        > MOST_DISPLACEMENT
        > displacement(exact, exact + 0.005 * torch.randn(128, 64))
    )


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), {"a": 32, "b": 32})


@pytest.fixture(scope="module")
def fitted(photos, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # These drawings are so alike that int8's noise is at the limit for offering the fp16 graph.
        patch.setattr(variants, "MOST_NOISE", 0.5)
        patch.setattr(variants, "MOST_SHIFT", 0.5)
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
    pixels = pixels_of(fitted.dataset.calibration, fitted.bundle.manifest.input)
    served = torch.from_numpy(Guard(fitted.bundle, "cpu").engine.outputs(pixels)["embedding"])
    restored = restore_guard(fitted.bundle)

    def embedding():
        final = restored.features(to_images(torch.from_numpy(pixels))).layers[-1]
        return functional.normalize(final)

    merged = embedding()
    for block in restored.network.model.blocks:
        del block.forward
    whole = embedding()
    # int8 moves the features further than merging does, but not in its direction.
    by_merging = (merged - whole).flatten()
    assert (served - whole).flatten() @ by_merging / by_merging.square().sum() > 0.6


def test_a_second_fit_reuses_the_features(fitted, photos, tmp_path, monkeypatch):
    computed, rows_of = [], caching.FeatureCache.rows_of

    def counted(cache, wanted, run, *rest):
        return rows_of(cache, wanted, lambda batch: computed.extend(batch) or run(batch), *rest)

    monkeypatch.setattr(caching.FeatureCache, "rows_of", counted)
    again = fit(None, photos, tmp_path / "again", **VIT | {"detector": "knn"})
    assert (again.shortcuts, computed) == (fitted.shortcuts, [])


@pytest.mark.parametrize(("allowed", "exact"), [(-1, False), (1, True)])
def test_a_loss_or_exact_keeps_shortcuts_out(photos, tmp_path, monkeypatch, allowed, exact):
    monkeypatch.setattr(trial, "ALLOWED_LOSS", allowed)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = Backbone(FitConfig(size=42, exact=exact, cache=False))
    train = read_dataset(photos, source.spec).train
    runner = fastest_runner(source, train, Stopwatch())
    assert runner.photos(train, "Features").shape == (len(train), 768)
    assert not runner.extractor.shortcuts
    assert not (tmp_path / "cache").exists()


def test_the_cache_is_private_and_bounded_and_never_trusts_a_damaged_file(tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "LARGEST_CACHE_BYTES", 10_000)
    photo = SimpleNamespace(digest=2**64 - 1)

    def cached(key, value):
        cache = caching.FeatureCache(tmp_path, key)
        [row] = cache.rows_of([photo], lambda _: np.full((1, 1000), value, np.float32), 1, "")
        return set(row.tolist())

    (tmp_path / "first.features").write_bytes(b"cut short")
    assert [cached(key, 1) for key in ("first", "second", "third")] == [{1}] * 3
    assert cached("third", 2) == {1}
    assert [file.stat().st_mode & 0o077 for file in tmp_path.iterdir()] == [0, 0]
    content = bytearray((tmp_path / "third.features").read_bytes())
    content[-1000] ^= 1
    (tmp_path / "third.features").write_bytes(content)
    assert cached("third", 3) == {3}
