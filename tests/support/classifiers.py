"""A small ONNX classifier that needs no training: class k is strongest in channel k."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.pictures import scene

TINTS = [(190, 70, 70), (70, 190, 70), (70, 70, 190)]
PHOTOS = np.stack([np.asarray(scene(seed, (24, 16), TINTS[seed % 3])) for seed in range(6)])


def tint_weights(rows, channels=3):
    """The convolution [8, channels] and the last layer [len(rows), 8]."""
    generator = np.random.default_rng(0)
    mixing = np.vstack([np.eye(3), generator.normal(size=(5, 3))])[:, :channels]
    return mixing.astype("f4"), np.pad(3 * np.float32(rows), [(0, 0), (0, 5)]) + np.float32(0.01)


def tint_logits(images, rows=np.eye(3)):  # noqa: B008
    """What the graph computes before its tail, in NumPy, from images [N, H, W, C]."""
    mixing, last = tint_weights(rows, images.shape[3])
    return np.maximum(images @ mixing.T, 0).mean((1, 2)) @ last.T - 0.5


def tint_graph(*tail, shape=("n", 3, 16, 24), rows=np.eye(3), channels=3, outputs=None, stored=()):  # noqa: B008
    """`tail` is the nodes from the logits `z` to the output `y`."""
    mixing, last = tint_weights(rows, channels)
    is_last = shape is not None and shape[3] in (1, 3)
    nodes = [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2] if is_last else [0, 1, 2, 3]),
        node("Conv", "t mixing", "c"),
        node("Relu", "c", "r"),
        node("AveragePool", "r", "a", kernel_shape=[2, 2], strides=[2, 2]),
        node("GlobalAveragePool", "a", "p"),
        node("Flatten", "p", "f"),
        node("MatMul", "f last", "m"),
        node("Add", "m bias", "z"),
        *(tail or [node("Identity", "z", "y")]),
    ]
    bias = np.full(len(rows), -0.5, "f4")
    weights = {"mixing": mixing[:, :, None, None], "last": last.T, "bias": bias, **dict(stored)}
    graph = helper.make_graph(
        nodes,
        "tints",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        outputs or [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, len(rows)])],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    opsets = [helper.make_opsetid("", 13)]
    opsets += [helper.make_opsetid("ai.onnx.ml", 2)] * any(each.domain for each in nodes)
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def node(operator, inputs, outputs, **attributes):
    return helper.make_node(operator, inputs.split(), outputs.split(), outputs, **attributes)


def saved(model, folder, **metadata):
    helper.set_model_props(model, metadata)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"
