"""Checkpoints, modules, Hugging Face models and class lists, as their tools write them."""

import argparse
import collections
import json

import numpy as np
import pytest
import timm
import torch
import transformers
from timm.utils import CheckpointSaver, ModelEmaV3
from torch import nn

import oodguard_training
from oodguard import Guard
from oodguard.errors import UsageError
from oodguard.images import decode
from oodguard_training.export.editing import cpu_session
from oodguard_training.fitting.class_order import class_order, told_names
from oodguard_training.fitting.classifiers import open_classifier
from oodguard_training.fitting.config import FitConfig
from oodguard_training.guards.weights import restore_guard
from oodguard_training.models.hugging_face import processor_preprocessing
from oodguard_training.models.normalisation import Normalise
from oodguard_training.tensors import to_images
from tests.support.classifiers import PHOTOS
from tests.support.pictures import scene, write_classes

IMAGES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def network(outputs=3, **options):
    return timm.create_model("test_resnet", num_classes=outputs, **options).eval()


def logits_of(model, **options):
    source = open_classifier(model, FitConfig(size=32, **options))
    source.prepare(3)
    return source.classify(IMAGES)


def test_a_checkpoint_of_timms_trainer_gives_either_set_of_weights(tmp_path):
    model, average = network(), ModelEmaV3(network())
    optimiser, arguments = torch.optim.SGD(model.parameters()), argparse.Namespace(model="x")
    saver = CheckpointSaver(model, optimiser, arguments, average, checkpoint_dir=tmp_path)
    saver.save_checkpoint(0, metric=np.float64(0.9))
    path = tmp_path / "model_best.pth.tar"
    assert torch.equal(logits_of("timm:test_resnet", weights=path), model(IMAGES))
    averaged = logits_of("timm:test_resnet", weights=path, weights_key="state_dict_ema")
    assert torch.equal(averaged, average.module(IMAGES))
    with pytest.raises(UsageError, match="under state_dict; state_dict_ema"):
        logits_of("timm:test_resnet", weights=path, weights_key="ema")


class AttributeDict(dict):
    """As Lightning keeps its hyperparameters."""


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_whatever_lies_beside_the_weights_is_passed_over_and_never_run(tmp_path):
    model = network()
    checkpoint = {
        "hyper_parameters": AttributeDict(root=tmp_path, rates=np.arange(3.0), best=np.int32(1)),
        "history": collections.defaultdict(list, loss=[np.float32(1)]),
        "callback": Trap(tmp_path / "ran"),
        "class_weights": torch.ones(3),
        "run": {"network": model.state_dict(prefix="model._orig_mod.")},
    }
    torch.save(checkpoint, tmp_path / "last.ckpt")
    assert torch.equal(logits_of("test_resnet", weights=tmp_path / "last.ckpt"), model(IMAGES))
    assert not (tmp_path / "ran").exists()
    torch.save(model, tmp_path / "whole.pt")
    with pytest.raises(UsageError, match="no state dict, and code is never unpickled"):
        logits_of("test_resnet", weights=tmp_path / "whole.pt")


def test_a_head_of_dropout_and_linear_is_taken_but_no_deeper_one(tmp_path):
    model, path = network(), tmp_path / "w.pt"
    width = model.fc.in_features
    model.fc = nn.Sequential(nn.Dropout(), nn.Linear(width, 5)).eval()
    torch.save(model.state_dict(), path)
    assert torch.equal(logits_of("test_resnet", weights=path), model(IMAGES))
    model.fc = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3))
    torch.save(model.state_dict(), path)
    with pytest.raises(UsageError, match="export it to ONNX"):
        logits_of("test_resnet", weights=path)


def test_one_grey_output_at_a_size_that_is_not_square_is_served_and_restored(tmp_path):
    model = network(1, in_chans=1)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    counts = {f"{split}/{name}": 12 for split in ("train", "val") for name in "ab"}
    options = {"size": "16x24", "expected_accuracy": 0.1, "force": True, "detector": "vim"}
    data = write_classes(tmp_path / "data", counts)
    oodguard_training.fit(
        "test_resnet", data, tmp_path / "out", weights=tmp_path / "w.pt", **options
    )
    guard, images = Guard.load(tmp_path / "out"), to_images(torch.from_numpy(PHOTOS))
    grey = torch.einsum("nchw,c->nhw", images, torch.tensor([0.299, 0.587, 0.114]))[:, None]
    logits, scores = map(torch.from_numpy, guard.engine.run(PHOTOS))
    assert logits.softmax(1)[:, 1:] == pytest.approx(model(2 * grey - 1).sigmoid(), abs=1e-5)
    assert restore_guard(guard.bundle)(images)[1] == pytest.approx(scores, abs=1e-3)


class Closed(nn.Module):
    def __init__(self, model, activation):
        super().__init__()
        self.model, self.activation = model, activation

    def forward(self, images):
        return self.activation(self.model(images))


@pytest.mark.parametrize(
    "closing", [nn.Softmax(1), nn.LogSoftmax(1), torch.sigmoid_, nn.Identity()]
)
def test_a_modules_closing_activation_is_not_applied_twice(closing):
    model = network()
    assert torch.equal(logits_of(Closed(model, closing)), model(IMAGES))


def test_a_module_with_one_squeezed_sigmoid_exports_two_logits():
    layers = nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1)
    model = Closed(nn.Sequential(*layers), lambda logit: logit.sigmoid()[:, 0])
    source = open_classifier(model, FitConfig(size=(16, 24), mean=[0], std=[1]))
    assert source.prepare(2) == 2
    [rows] = cpu_session(source.extractor("final", PHOTOS).graph).run(None, {"pixels": PHOTOS})
    theirs = model(to_images(torch.from_numpy(PHOTOS)))
    assert torch.from_numpy(rows[:, -2:]).softmax(1)[:, 1] == pytest.approx(theirs, abs=1e-5)


@pytest.fixture(scope="module")
def hugging_face(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hf")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 32, "patch_size": 16}
    config = transformers.ViTConfig(
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.3,
        id2label={0: "Cow", 1: "ant", 2: "bee"},
        **sizes,
    )
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(folder)
    return folder


def test_a_hugging_face_folder_answers_as_its_pipeline_does(hugging_face):
    source = open_classifier(f"hf:{hugging_face}", FitConfig())
    classes = class_order(None, source.own_classes, ["ant", "cow"], source.prepare(3))
    assert classes == ["cow", "ant", "bee"]
    pictures = [scene(seed, (75, 50)) for seed in range(3)]
    pixels = np.stack([decode(picture, source.spec) for picture in pictures])
    [rows] = cpu_session(source.extractor("detail", pixels).graph).run(None, {"pixels": pixels})
    pipeline = transformers.pipeline("image-classification", str(hugging_face), device="cpu")
    for row, answers in zip(rows, pipeline(pictures), strict=True):
        ours = dict(zip(classes, torch.tensor(row[-3:]).softmax(0).tolist(), strict=True))
        assert ours == pytest.approx({a["label"].lower(): a["score"] for a in answers}, abs=0.005)


@pytest.mark.parametrize("family", ["ViT", "DeiT", "Bit", "MobileViT", "EfficientNet", "Levit"])
def test_image_processors_are_reproduced(family, tmp_path):
    processor = getattr(transformers, f"{family}ImageProcessor")()
    processor.save_pretrained(tmp_path)
    found, picture = processor_preprocessing(str(tmp_path)), scene(5, (517, 380))
    ours = Normalise(found.rule)(to_images(torch.tensor(decode(picture, found.spec())[None])))
    theirs = processor(picture, return_tensors="pt").pixel_values
    assert (ours - theirs).abs().mean() * 255 * max(found.rule.std) < 0.5


def test_remote_code_and_an_untrained_head_are_refused(hugging_face, tmp_path):
    transformers.ViTModel.from_pretrained(hugging_face).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="not a trained classifier"):
        open_classifier(f"hf:{tmp_path}", FitConfig())
    own = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": own}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UsageError, match="code of its own, which is never run"):
        open_classifier(f"hf:{tmp_path}", FitConfig())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        "0 sea lion\n1 ant\n2 bee\n",
        "2: ant\r\n1: sea lion\r\n3: bee",
        "0,Sea_Lion\n1,ant\n2,bee",
        "sea lion, Otaria\nant, emmet\nbee",
        '{"2": "bee", "0": "sea lion", "1": "ant"}',
        '{"model_type": "vit", "id2label": {"0": "sea lion", "1": "ant", "2": "bee"}}',
        '{"ant": 1, "bee": 2, "sea lion": 0}',
        "{0: 'sea lion', 1: 'ant', 2: 'bee'}",
    ],
)
def test_class_lists(text, tmp_path):
    (path := tmp_path / "labels, final.txt").write_text(text)
    names = class_order(told_names(str(path)), None, ["ant", "bee", "sea lion"], 3)
    assert names == ["sea lion", "ant", "bee"]


def test_numbers_that_belong_to_the_names_stay():
    assert class_order(["2 stars", "1 star"], None, ["1 star", "2 stars"], 2)[0] == "2 stars"


def test_a_models_own_names_are_used_where_they_fit_the_folders():
    assert class_order(None, ["LABEL_0", "LABEL_1"], ["a", "b"], 2) == ["a", "b"]
    assert class_order(None, None, ["n01443537"], 1000).index("n01443537") == 1
    by_name = class_order(None, None, ["goldfish", "golf_ball"], 1000)
    assert (by_name.index("golf_ball"), len(set(by_name))) == (574, 1000)
    with pytest.raises(UsageError, match="match none of its classes, or several: cats"):
        class_order(None, ["dog", "cat"], ["cats", "dog"], 2)
    with pytest.raises(UsageError, match="Name every output in order with --classes"):
        class_order(None, None, ["a", "b"], 3)
