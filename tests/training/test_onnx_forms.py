"""ONNX classifiers in the forms that converters and quantisers write."""

import json

import numpy as np
import onnxruntime as ort
import pytest
import torch
from onnx import TensorProto, helper
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from PIL import Image
from scipy.special import expit, softmax

import oodguard_training
from oodguard import Guard
from oodguard.errors import UsageError
from oodguard_training.export.editing import cpu_session
from oodguard_training.fitting.classifiers import open_classifier
from oodguard_training.fitting.config import FitConfig
from oodguard_training.models.normalisation import Normalise
from oodguard_training.tensors import to_images
from tests.support.classifiers import PHOTOS, node, saved, tint_graph, tint_logits
from tests.support.pictures import write_classes

IMAGES = PHOTOS / np.float32(255)
LOGITS = tint_logits(IMAGES)
SOFTMAX = node("Softmax", "z", "y")
ML = {"domain": "ai.onnx.ml"}


def opened(path, class_count=3, **options):
    source = open_classifier(path, FitConfig(mean=[0], std=[1], **options))
    source.prepare(class_count)
    return source


def logits_of(source):
    return source.classify(Normalise(source.rule)(to_images(torch.from_numpy(PHOTOS)))).numpy()


def joined_rows(source):
    """The features and logits of all the photos in one batch, from the graph that would ship."""
    extractor = source.extractor("detail", PHOTOS)
    [rows] = cpu_session(extractor.graph).run(None, {"pixels": PHOTOS})
    return np.split(rows, [-extractor.logit_count], axis=1)


def own_answers(path):
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    return np.vstack([session.run(None, feed)[0] for feed in feeds()])


def feeds():
    return ({"x": image.transpose(2, 0, 1)[None]} for image in IMAGES)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = feeds()

    def get_next(self):
        return next(self.left, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic", "fp16"])
def test_onnx_runtimes_own_tools_leave_the_confidence_and_the_features(form, tmp_path):
    model = tint_graph(SOFTMAX, shape=(1 if form == "fp16" else "n", 3, 16, 24))
    path = tmp_path / "smaller.onnx"
    if form == "fp16":
        path = saved(convert_float_to_float16(model, keep_io_types=True), tmp_path)
    elif form == "dynamic":
        quantization.quantize_dynamic(
            saved(model, tmp_path), path, weight_type=quantization.QuantType.QUInt8
        )
    else:
        quantization.quantize_static(
            saved(model, tmp_path), path, Calibration(), quantization.QuantFormat[form]
        )
    features, logits = joined_rows(opened(path))
    assert softmax(logits, 1) == pytest.approx(own_answers(path), abs=0.006)
    assert logits == pytest.approx(LOGITS, abs=0.06)
    assert features[:, -8:-5] == pytest.approx(IMAGES.mean((1, 2)), abs=0.02)


@pytest.mark.parametrize(
    "tail",
    [
        [node("LogSoftmax", "z", "y")],
        [node("Sigmoid", "z", "y")],
        [node("Softmax", "z", "s"), node("Log", "s", "y")],
    ],
    ids=lambda tail: tail[-1].op_type,
)
def test_a_closing_activation_is_not_applied_twice(tail, tmp_path):
    assert logits_of(opened(saved(tint_graph(*tail), tmp_path))) == pytest.approx(LOGITS, abs=1e-5)


def test_a_softmax_that_is_spelled_out_keeps_its_probabilities(tmp_path):
    tail = node("Exp", "z", "e"), node("ReduceSum", "e axis", "s"), node("Div", "e s", "y")
    source = opened(saved(tint_graph(*tail, stored={"axis": [1]}), tmp_path))
    assert softmax(logits_of(source), 1) == pytest.approx(softmax(LOGITS, 1), abs=1e-5)


@pytest.mark.parametrize("last", ["Sigmoid", "Identity", "HardSigmoid"])
def test_one_output_is_the_second_of_two_classes(last, tmp_path):
    rows = [[-1, 1, 0]]
    source = opened(saved(tint_graph(node(last, "z", "y"), rows=rows), tmp_path), 2)
    logit = tint_logits(IMAGES, rows)[:, 0]
    second = (0.2 * logit + 0.5).clip(0, 1) if last == "HardSigmoid" else expit(logit)
    assert softmax(logits_of(source), 1)[:, 1] == pytest.approx(second, abs=1e-5)


@pytest.mark.parametrize("shape", [("n", "c", "h", "w"), (-1, 16, 24, 3), (4, 3, 16, 24), None])
def test_any_axis_may_be_symbolic_or_fixed(shape, tmp_path):
    source = opened(saved(tint_graph(shape=shape), tmp_path), size="16x24")
    assert logits_of(source) == pytest.approx(LOGITS, abs=1e-5)


def test_one_channel_is_grey_and_a_built_in_batch_of_one_is_looped(tmp_path):
    tail = node("Reshape", "z one_row", "y")
    model = tint_graph(tail, shape=("n", 16, 24, 1), channels=1, stored={"one_row": [1, 3]})
    grey = np.stack([np.asarray(Image.fromarray(photo).convert("L")) for photo in PHOTOS])
    logits = joined_rows(opened(saved(model, tmp_path)))[1]
    assert logits == pytest.approx(tint_logits(grey[..., None] / 255), abs=1e-3)


def test_an_old_opset_with_an_image_scaler(tmp_path):
    model = tint_graph(SOFTMAX)
    model.ir_version, model.opset_import[0].version = 3, 7
    model.graph.node[0].CopyFrom(node("ImageScaler", "x", "t", scale=2.0, bias=[-1.0, 0.0, 0.5]))
    expected = tint_logits(2 * IMAGES + [-1, 0, 0.5])
    assert logits_of(opened(saved(model, tmp_path))) == pytest.approx(expected, abs=1e-4)


def labelled(names):
    """As Custom Vision's older exports end: a label, and a map from names to probabilities."""
    scores = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.STRING, scores))
    outputs = [
        helper.make_tensor_value_info("classLabel", TensorProto.STRING, None),
        helper.make_value_info("loss", maps),
    ]
    tail = [
        SOFTMAX,
        node("ArgMax", "y", "top", axis=1),
        node("ArrayFeatureExtractor", "names top", "classLabel", **ML),
        node("ZipMap", "y", "loss", classlabels_strings=names, **ML),
    ]
    rows = [[0, 0, 1], [-1, -1, -1], [1, 0, 0], [0, 1, 0]]
    stored = {"names": np.array(names, object)}
    return tint_graph(*tail, outputs=outputs, rows=rows, stored=stored), rows


def test_label_outputs_name_the_classes_and_not_every_class_needs_photos(tmp_path):
    model, rows = labelled(["C", "none", "A", "B"])
    path = saved(model, tmp_path, **{"Image.NominalPixelRange": "Normalized_0_1"})
    counts = {f"{split}/{name}": 12 for split in ("train", "val") for name in "abc"}
    data = write_classes(tmp_path / "data", counts)
    summary = oodguard_training.fit(path, data, tmp_path / "out", force=True)
    guard = Guard.load(tmp_path / "out")
    assert guard.manifest.classes == ["c", "none", "a", "b"]
    assert guard.engine.run(PHOTOS)[0] == pytest.approx(tint_logits(IMAGES, rows), abs=1e-4)
    assert summary.accuracy == 1
    assert [row.name for row in summary.class_rows()] == ["c", "a", "b"]
    assert {each.label for each in summary.selection.left_out_classes} == {0, 2, 3}
    lines = "\n".join(summary.lines())
    assert "most detectors reject them: none" in lines
    assert "--size 16x24 --crop 0 --interpolation bilinear --mean 0 --std 1" in lines


def test_the_scores_are_found_behind_features_and_indices(tmp_path):
    outputs = [
        helper.make_tensor_value_info("top", TensorProto.INT64, None),
        *(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "fz"),
    ]
    model = tint_graph(node("ArgMax", "z", "top", axis=1), outputs=outputs[1:2] + outputs[::2])
    assert logits_of(opened(saved(model, tmp_path))) == pytest.approx(LOGITS, abs=1e-5)


@pytest.mark.parametrize(
    ("metadata", "options"),
    [
        (
            {"author": "Ultralytics", "imgsz": "[32, 32]", "names": "{0: 'z', 1: 'y', 2: 'x'}"},
            "--size 32 --crop 1 --crop-mode center --interpolation bilinear --mean 0 --std 1 "
            "--pixel-max 1 --rgb",
        ),
        (
            {
                "Image.BitmapPixelFormat": "Bgr8",
                "Image.NominalPixelRange": "NominalRange_0_255",
                "labels": json.dumps(["z", "y", "x"]),
            },
            "--size 32 --crop 0 --interpolation bilinear --mean 0 --std 1 --pixel-max 255 --bgr",
        ),
    ],
    ids=["Ultralytics", "Custom Vision"],
)
def test_metadata_gives_the_classes_and_the_preprocessing(metadata, options, tmp_path):
    shape = ("n", 3, "h", "w") if "imgsz" in metadata else ("n", 3, 32, 32)
    source = open_classifier(saved(tint_graph(shape=shape), tmp_path, **metadata), FitConfig())
    assert source.own_classes == ["z", "y", "x"]
    assert source.preprocessing.as_options() == options


MAP = [helper.make_tensor_value_info("r", TensorProto.FLOAT, None)]


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (tint_graph(outputs=MAP), {}, "not a classifier"),
        (tint_graph(shape=("n", 3, "h", "w")), {}, "takes any size"),
        (tint_graph(), {"size": "24x16"}, "takes 16 x 24 pixels, not 24 x 16"),
        (tint_graph(shape=("n", 4, 16, 24)), {}, "1 or 3 channels"),
        (
            tint_graph(node("Reshape", "z rows", "y"), shape=(4, 3, 8, 8), stored={"rows": [4, 3]}),
            {},
            "only batches of 4",
        ),
    ],
)
def test_what_cannot_be_taken_is_refused_with_its_cause(model, options, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        opened(saved(model, tmp_path), **options)
