"""Feeding a classifier as its own library does, and noticing when that is not so."""

import csv
import re

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from scipy.special import softmax

from oodguard.errors import UsageError
from oodguard.images import decode, png_of
from oodguard_training.data.dataset import read_dataset
from oodguard_training.fitting.classifiers import open_classifier
from oodguard_training.fitting.config import FitConfig
from oodguard_training.fitting.outputs import name_outputs
from oodguard_training.fitting.source import as_told
from oodguard_training.models.loader import published_preprocessing, timm_preprocessing
from oodguard_training.models.normalisation import IMAGENET, Normalise
from oodguard_training.models.stages import is_channels_last
from oodguard_training.tensors import to_images
from tests.support.classifiers import saved, tint_graph, tint_logits
from tests.support.pictures import scene, write_classes

PICTURES = [scene(1, (403, 301)), scene(2, (290, 511)), scene(3, (100, 100))]


def assert_same_input(preprocessing, transform):
    spec = preprocessing.spec()
    for picture in PICTURES:
        pixels = decode(picture, spec)
        ours = Normalise(preprocessing.rule)(to_images(torch.tensor(pixels[None])))[0]
        grey_levels = (ours - transform(picture)).abs() * 255 * min(preprocessing.rule.std)
        assert grey_levels.max() < 2.1
        assert grey_levels.mean() < 0.05
        assert np.array_equal(decode(png_of(pixels, spec), spec), pixels)


def test_every_kind_of_timm_configuration_gives_timms_own_input():
    kinds = {}
    for config in map(timm.models.get_pretrained_cfg, timm.list_pretrained()):
        is_square = config.input_size[1] == config.input_size[2]
        kinds[config.crop_mode, np.sign(config.crop_pct - 1), is_square] = config.to_dict()
    assert {("squash", -1, True), ("border", 0, True), ("center", 1, True)} <= set(kinds)
    for config in kinds.values():
        theirs = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
        assert_same_input(timm_preprocessing(config), theirs)


@pytest.mark.parametrize("name", ["resnet50", "resnet50.IMAGENET1K_V1", "efficientnet_b1"])
def test_torchvision_is_fed_as_its_default_or_named_weights_are(name):
    architecture, _, tag = name.partition(".")
    weights = torchvision.models.get_model_weights(architecture)[tag or "DEFAULT"]
    assert_same_input(published_preprocessing("torchvision", name), weights.transforms())


def test_googlenet_keeps_its_input_transform_and_needs_no_side_heads(tmp_path):
    options = {"transform_input": True, "aux_logits": False, "init_weights": False}
    model = torchvision.models.googlenet(num_classes=3, **options)
    images = torch.rand(4, 3, 64, 64)
    for layer in model.modules():
        layer.momentum = 1  # Else an untrained network's output hardly depends on its input.
    model(Normalise(IMAGENET)(images))
    torch.save(model.state_dict(), tmp_path / "w.pt")
    source = open_classifier("torchvision:googlenet", FitConfig(weights=tmp_path / "w.pt", size=64))
    with torch.no_grad():
        theirs = model.eval()(Normalise(IMAGENET)(images))
        assert source.classify(Normalise(source.rule)(images)) == pytest.approx(theirs, abs=1e-3)


def test_with_bgr_each_colour_keeps_its_published_mean():
    published, images = published_preprocessing("timm", "resnet18"), torch.rand(1, 3, 4, 4)
    rule = as_told(published, FitConfig(bgr=True)).rule
    assert torch.equal(Normalise(rule)(images), Normalise(IMAGENET)(images).flip(1))


def test_channels_last_is_told_in_maps_that_are_not_square():
    assert is_channels_last((1, 8, 12, 12), 32 / 48)
    assert not is_channels_last((1, 8, 8, 12), 32 / 48)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    counts = {f"{split}/{name}": n for split, n in [("train", 12), ("val", 1)] for name in "abc"}
    return write_classes(tmp_path_factory.mktemp("fed"), counts)


def check(path, data, **options):
    source = open_classifier(path, FitConfig(**options))
    return name_outputs(source, read_dataset(data, source.spec))


def options_in(message):
    options = {k.replace("-", "_"): v for k, v in re.findall(r"--([a-z-]+) ([^-\s]\S*)", message)}
    numbers = {name: float(options[name]) for name in ("crop", "pixel_max")}
    return {**options, **numbers, "bgr": "--bgr" in message}


def test_the_hint_for_blue_first_reverses_the_mean_and_std(tmp_path):
    # The fourth class has no mirror image, so no class order explains all the errors.
    counts = {f"{split}/{name}": 12 for split in ("train", "val") for name in "abcd"}
    rows = [[0, 0, 1], [0, 1, 0], [1, 0, 0], [-1, 0.7, 0.7]]
    data, path = write_classes(tmp_path / "data", counts), saved(tint_graph(rows=rows), tmp_path)
    hint = "--mean 0.406,0.456,0.485 --std 0.225,0.224,0.229 --pixel-max 1 --bgr"
    with pytest.raises(UsageError, match=hint):
        check(path, data)


@pytest.mark.parametrize("columns", [["label", "confidence"], ["a", "b", "c"]])
def test_predictions_expose_a_preprocessing_that_accuracy_does_not(data, tmp_path, columns):
    paths = sorted(data.glob("train/*/*.png"))
    steps = torchvision.transforms
    theirs = steps.Compose([steps.Resize(18), steps.CenterCrop(16)])
    images = np.stack([np.asarray(theirs(Image.open(path))) for path in paths]) / 127.5 - 1
    with (tmp_path / "answers.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", *columns])
        for path, row in zip(paths, softmax(tint_logits(images), 1), strict=True):
            cells = row if "a" in columns else ["abc"[row.argmax()], row.max()]
            writer.writerow([path.relative_to(data), *cells])
    model = saved(tint_graph(shape=("n", 3, 16, 16)), tmp_path)
    assert check(model, data) == ["a", "b", "c"]
    with pytest.raises(UsageError, match=r"agree with .*--crop 0\.875 .*--std 0\.5 ") as refusal:
        check(model, data, predictions=tmp_path / "answers.csv")
    advised = options_in(str(refusal.value))
    assert check(model, data, predictions=tmp_path / "answers.csv", **advised) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,label\nx.png,a", "columns `path`"),
        ("path,label\nx.png,dog", "lacks: dog"),
        ("path,label,confidence\nx.png,a,97", "from 0 to 1"),
        ("path,label,confidence\nx.png,a", "must have the columns"),
        ("path,label\nx.png,a", "x.png, of --predictions: The file cannot be read"),
    ],
)
def test_a_faulty_file_of_predictions_is_refused_with_its_cause(data, tmp_path, text, cause):
    (tmp_path / "answers.csv").write_text(text)
    with pytest.raises(UsageError, match=cause):
        check(saved(tint_graph(), tmp_path), data, predictions=tmp_path / "answers.csv")
