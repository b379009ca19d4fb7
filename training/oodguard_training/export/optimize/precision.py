"""Graphs in cheaper arithmetic: 8-bit integers for CPUs, and half precision for GPUs.

Activations get fixed scales, from sample photos. Scales found at run time would be shared by a
batch, and one image's score would then depend on the others.
"""

import copy
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from oodguard.images import Pixels
from oodguard.runtime.engine import Floats
from oodguard_training.export.building import Builder, import_runtime_operators
from oodguard_training.export.editing import cpu_session
from oodguard_training.export.tracing import quietly

# Without VNNI, a CPU adds pairs of products in 16 bits, which 8-bit weights would overflow.
WEIGHT_LEVELS = 63
HEADROOM = 1.1  # For inputs beyond what the samples reach.
SMALLEST_MATRIX, FEWEST_ROWS = 4096, 8
MOST_OUTLYING_SHARE, OUTLYING_FACTOR = 0.01, 3


@dataclass(frozen=True)
class _Product:
    """`rows @ weight + bias`, as a MatMul and an Add."""

    multiply: onnx.NodeProto
    add: onnx.NodeProto
    weight: Floats
    bias: Floats
    bias_name: str


def integer_share(model: onnx.ModelProto) -> tuple[float, float]:
    """The share of the weights that `products_in_int8` and `convolutions_in_int8` would take.

    Grouped convolutions void the second: in int8 they are slower, and far less exact.
    """
    sizes = {tensor.name: int(np.prod(tensor.dims)) for tensor in model.graph.initializer}
    filters = [node for node in model.graph.node if node.op_type == "Conv"]
    grouped = any(a.name == "group" and a.i > 1 for node in filters for a in node.attribute)
    dense = 0 if grouped else sum(sizes.get(node.input[1], 0) for node in filters)
    total = max(1, sum(sizes.values()))
    return sum(product.weight.size for product in _products(model)) / total, dense / total


def products_in_int8(
    model: onnx.ModelProto, samples: Pixels
) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """Return the graph with integer products, and a float graph with the same rounded weights."""
    ranges = _ranges(model, [each.multiply.input[0] for each in _products(model)], samples)
    by_input = defaultdict(list)
    for product in _products(model):
        by_input[product.multiply.input[0]].append(product)
    node = Builder("int8/")
    rounded: dict[str, Floats] = {}
    replaced: dict[str, list[onnx.NodeProto]] = {}
    for rows, (low, mean, high) in ranges.items():
        products, first = by_input.pop(rows), len(node.nodes)
        reach = np.maximum(-low, high)
        outlying = _outlying_channels(reach)
        is_rounded = ~np.isin(np.arange(len(reach)), outlying)
        low, high = low * is_rounded, high * is_rounded
        gain = _balancing_gain(reach * is_rounded, [each.weight for each in products])
        least = HEADROOM * (low * gain).min(initial=0)
        most = HEADROOM * (high * gain).max(initial=0)
        step = np.float32(max(most - least, 1e-6) / 255)
        zero = np.uint8(round(-least / step))
        levels = node("QuantizeLinear", node("Mul", rows, gain), step, zero)
        apart = node("Gather", rows, outlying, axis=-1) if outlying else None
        for each in products:
            weight = each.weight * is_rounded[:, None] / gain[:, None]
            steps = np.abs(weight).max(0).clip(1e-12) / np.float32(WEIGHT_LEVELS)
            whole = np.round(weight / steps).astype(np.int8)
            near = whole * steps * gain[:, None]
            near[outlying] = each.weight[outlying]
            bias = each.bias + mean @ (each.weight - near)  # Undoes the rounding's average effect.
            operands = (levels, whole, step, steps, zero, "", bias)
            if apart:
                parts = (
                    node("MatMulIntegerToFloat", *operands),
                    node("MatMul", apart, near[outlying]),
                )
                node("Add", *parts, output=each.add.output[0])
            else:
                node("MatMulIntegerToFloat", *operands, output=each.add.output[0])
            rounded |= {each.multiply.input[1]: near, each.bias_name: bias}
            replaced[each.multiply.output[0]], replaced[each.add.output[0]] = node.nodes[first:], []
            first = len(node.nodes)

    float_graph = copy.deepcopy(model)
    nodes = [new for old in model.graph.node for new in replaced.get(old.output[0], [old])]
    used = {name for each in nodes for name in each.input}
    kept = [tensor for tensor in model.graph.initializer if tensor.name in used]
    graph = model.graph
    integer = helper.make_model(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, kept + node.weights),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        functions=model.functions,
    )
    import_runtime_operators(integer)
    for tensor in float_graph.graph.initializer:
        if tensor.name in rounded:
            tensor.CopyFrom(numpy_helper.from_array(rounded.pop(tensor.name), tensor.name))
    return integer, float_graph


def convolutions_in_int8(model: onnx.ModelProto, samples: Pixels) -> onnx.ModelProto:
    from onnxruntime import quantization

    batches = ({"pixels": pixels[None]} for pixels in samples)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Pixels] | None:
            return next(batches, None)

    with quietly(), tempfile.TemporaryDirectory() as folder:
        quantization.quantize_static(
            copy.deepcopy(model),
            file := Path(folder, "int8.onnx"),
            Reader(),
            op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool"],
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            calibration_providers=["CPUExecutionProvider"],
        )
        return onnx.load(file)


def in_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """The graph computing in half precision, with the same inputs and outputs."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    with quietly():  # It notes each weight that it rounds to zero.
        half: onnx.ModelProto = convert_float_to_float16(copy.deepcopy(model), keep_io_types=True)
    OnnxModel.graph_topological_sort(half.graph)
    return half


def _products(model: onnx.ModelProto) -> list[_Product]:
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    readers = defaultdict(list)
    for node in model.graph.node:
        for name in node.input:
            readers[name].append(node)
    products = []
    for node in model.graph.node:
        if node.op_type != "MatMul" or node.input[1] not in weights:
            continue
        add, *others = readers[node.output[0]] or [node]
        biases = [weights[name] for name in add.input if name in weights]
        if others or add.op_type != "Add" or not biases:
            continue
        if any(len(readers[name]) > 1 for name in (node.input[1], biases[0].name)):
            continue
        weight, bias = numpy_helper.to_array(weights[node.input[1]]), numpy_helper.to_array(*biases)
        if weight.size >= SMALLEST_MATRIX and bias.shape == weight.shape[1:]:
            products.append(_Product(node, add, weight, bias, biases[0].name))
    return products


def _ranges(
    model: onnx.ModelProto, names: list[str], samples: Pixels
) -> dict[str, tuple[Floats, Floats, Floats]]:
    """Each channel's least, mean and most, for the tensors with enough rows to be worth it."""
    watched, names = copy.deepcopy(model), list(dict.fromkeys(names))
    watched.graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names
    )
    session = cpu_session(watched)
    del watched
    extremes: dict[str, list[Floats]] = defaultdict(list)
    for pixels in samples:
        for name, values in zip(names, session.run(names, {"pixels": pixels[None]}), strict=True):
            rows = values.reshape(-1, values.shape[-1])
            if len(rows) >= FEWEST_ROWS:
                extremes[name] += [rows.min(0), rows.mean(0), rows.max(0)]
    return {
        name: (np.min(seen, 0), np.mean(seen[1::3], 0), np.max(seen, 0))
        for name, seen in extremes.items()
    }


def _outlying_channels(reach: Floats) -> list[int]:
    """The few whose range would leave the rest no levels. They stay in floating point.

    Larger transformers have channels that reach hundreds of times further than the others
    (Dettmers et al., 2022).
    """
    usual = np.quantile(reach, 1 - MOST_OUTLYING_SHARE)
    if reach.max() <= OUTLYING_FACTOR * usual:
        return []
    return np.flatnonzero(reach > usual).tolist()


def _balancing_gain(reach: Floats, weights: list[Floats]) -> Floats:
    """Move half of each channel's excess range into the weights (Xiao et al., 2023)."""
    heft = np.max([np.abs(weight).max(1) for weight in weights], axis=0)
    floored_heft, floored_reach = (each + 0.05 * each.mean() + 1e-12 for each in (heft, reach))
    gain = np.sqrt(floored_heft / floored_reach)
    balanced: Floats = (gain / np.median(gain)).astype(np.float32)
    return balanced
