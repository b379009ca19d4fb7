"""A copy of a user's graph that ends in one row: pooled layers, and then the logits."""

import re
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from oodguard_training.export import editing
from oodguard_training.models.activation import SMALLEST_PROBABILITY
from oodguard_training.models.onnx_file.graph import Graph
from oodguard_training.models.onnx_file.scores import Scores, Tap
from oodguard_training.models.stages import is_channels_last

Shapes = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]
ROW = "tapped/all"
NO_STAGES = ("QuantizeLinear", "DynamicQuantizeLinear", "ConvInteger")


def find_stages(graph: Graph, shapes: Shapes) -> list[str]:
    """Name a transformer's residual sums, or else the last map at each resolution."""
    rows = {
        name: shape
        for name, (shape, dtype) in shapes.items()
        if shape[:1] == (1,)
        and (dtype.kind == "f" or dtype in (np.int8, np.uint8))
        and graph.producers[name].op_type not in NO_STAGES
    }
    sums = [
        name
        for name, shape in rows.items()
        if len(shape) == 3
        and (node := graph.producers[name]).op_type == "Add"
        and all(rows.get(each) == shape for each in node.input)
    ]
    # A map has the sides that the latest convolution or pooling gave: the input and attention
    # weights have four axes too.
    last_at: dict[tuple[int, ...], str] = {}
    sides = None
    for name, (shape, _) in shapes.items():
        if len(shape) != 4 or shape[2:] == (1, 1):
            continue
        if re.search("Conv|Pool", graph.producers[name].op_type):
            sides = shape[2:]
        if shape[2:] == sides and name in rows:
            last_at[shape[2:]] = name
    return sums or [name for name in rows if name in last_at.values()]


def tapped(
    graph: Graph, layers: list[Tap], scores: Scores, shapes: Shapes, aspect: float
) -> onnx.ModelProto:
    """Its first output is the row, and the others are the row's parts."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    taps = {f"tapped/{index}": tap for index, tap in enumerate([*layers, scores.logits])}
    for name, tap in taps.items():
        source = tap.name
        if tap.quantisation:
            source = _add(model, "DequantizeLinear", [source, *tap.quantisation], f"{name}/real")
        _add(model, "Cast", [source], name, to=TensorProto.FLOAT)
    # Outputs keep their names when the opset is converted; inner tensors may not.
    model = editing.ending_in(model, list(taps))
    model.ir_version = max(model.ir_version, editing.IR_VERSION)
    for value in model.graph.output:
        value.CopyFrom(helper.make_tensor_value_info(value.name, TensorProto.FLOAT, None))
    model = editing.at_opset(model, editing.OPSET)

    *names, logits = taps
    parts = [_pooled(model, name, shapes[taps[name].name][0], aspect) for name in names]
    parts.append(_as_logits(model, logits, scores))
    _add(model, "Concat", parts, ROW, axis=1)
    del model.graph.output[:], model.graph.value_info[:]
    model.graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None])
        for name in (ROW, *parts)
    )
    editing.strip_metadata(model)
    return model


def _pooled(model: onnx.ModelProto, name: str, shape: tuple[int, ...], aspect: float) -> str:
    axes = [1] if len(shape) == 3 else []
    if len(shape) == 4:
        axes = [1, 2] if is_channels_last(shape, aspect) else [2, 3]
    if axes:
        inputs = [name, _constant(model, f"{name}/axes", np.array(axes))]
        name = _add(model, "ReduceMean", inputs, f"{name}/mean")
    return _add(model, "Flatten", [name], f"{name}/row")


def _as_logits(model: onnx.ModelProto, name: str, scores: Scores) -> str:
    """A single output is the second of two classes: its probability, or its logit against 0."""
    shape = _constant(model, f"{name}/shape", np.array([-1, scores.count]))
    row = _add(model, "Reshape", [name, shape], f"{name}/row")
    is_probability = scores.kind == "probabilities"
    if scores.count == 1:
        whole = _constant(model, f"{name}/one", np.float32(1)) if is_probability else row
        first = _add(model, "Sub", [whole, row], f"{name}/first")
        row = _add(model, "Concat", [first, row], f"{name}/pair", axis=1)
    if is_probability:
        floor = _constant(model, f"{name}/floor", np.float32(SMALLEST_PROBABILITY))
        row = _add(model, "Log", [_add(model, "Max", [row, floor], f"{name}/max")], f"{name}/log")
    return row


def _add(model: onnx.ModelProto, operator: str, inputs: list[str], name: str, **given: Any) -> str:
    model.graph.node.append(helper.make_node(operator, inputs, [name], **given))
    return name


def _constant(model: onnx.ModelProto, name: str, value: Any) -> str:
    model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return name
