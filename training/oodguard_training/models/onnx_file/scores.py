"""Finding a graph's class scores among its outputs, and the logits behind them."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import NodeProto

from oodguard.errors import UsageError
from oodguard_training.models.activation import are_probabilities
from oodguard_training.models.onnx_file.graph import Graph

PASSING = {
    *("Identity", "Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Dropout"),
    *("QuantizeLinear", "DequantizeLinear"),
}
LABELLING = {
    *("ZipMap", "ArgMax", "TopK", "ReduceMax"),
    *("LabelEncoder", "CategoryMapper", "ArrayFeatureExtractor"),
}
ACTIVATIONS = {"Softmax", "LogSoftmax", "Sigmoid", "QLinearSoftmax", "QLinearSigmoid"}
LINEAR = {
    *("Gemm", "MatMul", "Conv", "FusedGemm", "FusedMatMul", "FusedConv", "MatMulNBits"),
    *("MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"),
    *("QLinearMatMul", "QLinearConv", "QGemm"),
}
SCORE_NAMES = re.compile("logit|prob|score|softmax|pred", re.IGNORECASE)


@dataclass(frozen=True)
class Tap:
    """A tensor to read, with the names of its scale and zero point if it is quantised."""

    name: str
    quantisation: tuple[str, ...] = ()


@dataclass(frozen=True)
class Scores:
    output: str
    """The tensor that the user's own code reads."""
    logits: Tap
    count: int
    kind: Literal["logits", "probabilities"]
    """What `logits` holds: probabilities, where the graph makes them in some way of its own."""


def find_scores(graph: Graph, images: NDArray[Any], class_count: int) -> Scores:
    """Of several outputs, take that with a number for each class, or else one named like scores."""
    names = [_unlabelled(graph, value.name) for value in graph.model.graph.output]
    names = [name for name in dict.fromkeys(names) if name in graph.producers]
    rows = {
        name: value.reshape(len(images), -1)
        for name, value in zip(names, graph.run(names, images) if names else [], strict=True)
        if _is_rows(value, len(images))
    }
    if not rows:
        raise UsageError(
            "No output of the graph is one row of class scores for each image, so it is not a "
            "classifier. Detection and segmentation models cannot be guarded."
        )

    def rank(name: str) -> tuple[bool, ...]:
        width = rows[name].shape[1]
        fits = (width == class_count, (width, class_count) == (1, 2))
        return *fits, _activation(graph, name) is not None, bool(SCORE_NAMES.search(name))

    output = max(rows, key=rank)
    values = torch.from_numpy(rows[output].astype(np.float32))
    count = values.shape[1]
    if activation := _activation(graph, output):
        return Scores(output, input_of(graph, activation), count, "logits")
    if count == 1:
        node = graph.producers.get(graph.before(output, PASSING))
        is_linear = node is not None and node.op_type in {*LINEAR, "Add", "QLinearAdd", "Mul"}
        is_probability = not is_linear and bool(((values >= 0) & (values <= 1)).all())
    else:
        is_probability = are_probabilities(values, tolerance=0.02)
    return Scores(output, Tap(output), count, "probabilities" if is_probability else "logits")


def last_linear(graph: Graph, logits: str) -> NodeProto | None:
    return next((node for node in graph.upstream(logits) if node.op_type in LINEAR), None)


def input_of(graph: Graph, node: NodeProto) -> Tap:
    """What `node` reads, on a scale that is the same for every image."""
    if node.op_type.startswith(("QLinear", "QGemm")):
        return Tap(node.input[0], tuple(node.input[1:3]))
    return Tap(graph.before(graph.source_of(node), {"DynamicQuantizeLinear"}))


def _unlabelled(graph: Graph, name: str) -> str:
    """The scores from which an output of labels, or of the best few scores, is made."""
    for node in graph.upstream(name):
        looks_up = node.op_type == "Gather" and not graph.is_computed(node.input[0])
        if node.op_type in LABELLING or looks_up:
            name = graph.source_of(node)
        elif node.op_type not in PASSING:
            break
    return name


def _is_rows(value: object, count: int) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiu" or value.size % count:
        return False
    return value.size // count in (1, *value.shape)


def _activation(graph: Graph, name: str) -> NodeProto | None:
    node = graph.producers.get(graph.before(name, {*PASSING, "Log"}))
    return node if node is not None and node.op_type in ACTIVATIONS else None
