"""Operations on ONNX graphs that keep what they compute."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime as ort
from google.protobuf.message import Message
from onnx import compose, helper, numpy_helper, version_converter

from oodguard.errors import UsageError

OPSET, IR_VERSION = 20, 10
SMALLEST_HALVED_TENSOR = 1024


def make_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


def opset_of(model: onnx.ModelProto) -> int:
    return next(int(each.version) for each in model.opset_import if each.domain in ("", "ai.onnx"))


def at_opset(model: onnx.ModelProto, least: int) -> onnx.ModelProto:
    if opset_of(model) >= least:
        return model
    try:
        return version_converter.convert_version(model, least)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise UsageError(
            f"The graph cannot be brought from opset {opset_of(model)} to {least}: {error}. "
            f"Export the classifier with opset {OPSET}."
        ) from error


def strip_metadata(message: Message) -> None:
    """Drop the stack traces that exporters embed: they hold the paths of a machine."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                strip_metadata(child)


def ending_in(model: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    """Copy `model` with these tensors as its outputs, and only the nodes that they need."""
    import onnx_ir  # slow to import
    from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

    edited = onnx_ir.from_proto(model)
    values = onnx_ir.convenience.create_value_mapping(edited.graph)
    edited.graph.outputs[:] = [values[name] for name in outputs]
    for remove in (RemoveUnusedNodesPass(), RemoveUnusedOpsetsPass()):
        remove(edited)
    return onnx_ir.to_proto(edited)


def gather_weights(model: onnx.ModelProto) -> None:
    """Make a weight of each constant node, and of each node that only renames a weight."""
    graph = model.graph
    weights, outputs = (
        {each.name: each for each in graph.initializer},
        {o.name for o in graph.output},
    )
    for at in reversed(range(len(graph.node))):
        node = graph.node[at]
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            tensor = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in weights:
            tensor = weights[node.input[0]]
        else:
            continue
        if node.output[0] not in outputs:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = node.output[0]
            del graph.node[at]


def store_in_half(model: onnx.ModelProto) -> None:
    """Replace each large weight by a half-precision one and a cast, which folds at load."""
    for tensor in model.graph.initializer:
        weights = numpy_helper.to_array(tensor)
        if weights.dtype != np.float32 or weights.size < SMALLEST_HALVED_TENSOR:
            continue
        if np.abs(weights).max() < np.finfo(np.float16).max:
            name = tensor.name
            tensor.CopyFrom(numpy_helper.from_array(weights.astype(np.float16), f"{name}.half"))
            cast = helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            model.graph.node.insert(0, cast)


def chain(
    first: onnx.ModelProto, second: onnx.ModelProto, outputs: Sequence[str]
) -> onnx.ModelProto:
    """Feed the first model's outputs to the second, in order, and name the second's `outputs`."""
    first, second = _at_one_opset(first, second)
    # With a prefix each, no name can clash, whoever made the graphs.
    front = compose.add_prefix_graph(first.graph, "in/", rename_inputs=False)
    back = compose.add_prefix_graph(second.graph, "out/")
    links = [
        (given.name, taken.name) for given, taken in zip(front.output, back.input, strict=True)
    ]
    graph = compose.merge_graphs(front, back, links)
    for value, name in zip(graph.output, outputs, strict=True):
        graph.node.append(helper.make_node("Identity", [value.name], [name]))
        value.name = name
    return _model_of(graph, first, second)


def raise_score(model: onnx.ModelProto, floor: onnx.ModelProto) -> onnx.ModelProto:
    """Make a guard's `score` the larger of its own and `floor`'s output, on the same pixels."""
    model, floor = _at_one_opset(model, floor)
    graph = compose.add_prefix_graph(model.graph, "in/", rename_inputs=False)
    beside = compose.add_prefix_graph(floor.graph, "floor/", rename_inputs=False)
    graph.node.extend(beside.node)
    graph.initializer.extend(beside.initializer)
    for value, old in zip(graph.output, model.graph.output, strict=True):
        if old.name == "score":
            node = helper.make_node("Max", [value.name, beside.output[0].name], [old.name])
        else:
            node = helper.make_node("Identity", [value.name], [old.name])
        graph.node.append(node)
        value.name = old.name
    return _model_of(graph, model, floor)


def _at_one_opset(*models: onnx.ModelProto) -> list[onnx.ModelProto]:
    opset = max(map(opset_of, models))
    return [at_opset(model, opset) for model in models]


def _model_of(
    graph: onnx.GraphProto, first: onnx.ModelProto, second: onnx.ModelProto
) -> onnx.ModelProto:
    """A graph that was made of two models' nodes, with all that those need."""
    domains = {each.domain: each for each in (*second.opset_import, *first.opset_import)}
    joined = helper.make_model(
        graph,
        opset_imports=domains.values(),
        ir_version=max(first.ir_version, second.ir_version),
        functions=[*first.functions, *second.functions],
    )
    strip_metadata(joined)
    return joined


def cpu_session(model: onnx.ModelProto) -> ort.InferenceSession:
    """Run a graph that takes something other than pixels, or that is run only a few times."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def loop_over_batch(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make a graph for one image take any number, by running it on each in turn."""
    body = compose.add_prefix_graph(model.graph, "one/")
    [source], results = model.graph.input, model.graph.output
    inner_source = body.input[0].name
    inner_results = [result.name for result in body.output]
    body.initializer.append(numpy_helper.from_array(np.zeros(1, np.int64), "one/batch_axis"))
    body.node.insert(0, helper.make_node("Unsqueeze", ["row", "one/batch_axis"], [inner_source]))
    del body.input[:], body.output[:]
    body.input.append(_with_batch(source, "row", []))
    for inner, result in zip(inner_results, results, strict=True):
        body.node.append(helper.make_node("Squeeze", [inner, "one/batch_axis"], [f"{inner}/row"]))
        body.output.append(_with_batch(result, f"{inner}/row", []))
    scan = helper.make_node(
        "Scan", [source.name], [result.name for result in results], body=body, num_scan_inputs=1
    )
    graph = helper.make_graph(
        [scan],
        "each_image",
        [_with_batch(source, source.name, ["batch"])],
        [_with_batch(result, result.name, ["batch"]) for result in results],
    )
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _with_batch(value: onnx.ValueInfoProto, name: str, batch: list[str]) -> onnx.ValueInfoProto:
    tensor = value.type.tensor_type
    shape = [*batch, *(dimension.dim_value for dimension in tensor.shape.dim[1:])]
    return helper.make_tensor_value_info(name, tensor.elem_type, shape)
