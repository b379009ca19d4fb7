"""A user's graph: following its nodes, and running it up to any tensor."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import helper, inliner, numpy_helper

from oodguard.errors import UsageError
from oodguard_training.export.editing import cpu_session, ending_in

FATAL_ONLY = 4


class Graph:
    def __init__(self, path: Path) -> None:
        try:
            model = inliner.inline_local_functions(onnx.load(path, "protobuf"))
            _replace_image_scalers(model.graph)
            self.model = _in_order(model)
            self.session = cpu_session(self.model)
        except Exception as error:  # protobuf, onnx and onnxruntime each have their own errors
            raise UsageError(f"{path} is not an ONNX model that can be run: {error}") from error
        graph = self.model.graph
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in self.stored]
        if len(inputs) != 1:
            raise UsageError(f"{path} must take one input, the image, and it takes {len(inputs)}.")
        self.input = inputs[0]
        self.producers: dict[str, onnx.NodeProto] = {}
        """The node that computes each tensor that depends on the image, in the order they run."""
        for node in graph.node:
            reads = node.op_type in ("If", "Loop") or any(map(self.is_computed, node.input))
            if reads and node.op_type != "Shape":
                self.producers.update(dict.fromkeys(filter(None, node.output), node))

    def is_computed(self, name: str) -> bool:
        return name == self.input.name or name in self.producers

    def upstream(self, name: str) -> Iterator[onnx.NodeProto]:
        """The nodes that lead to `name`, the nearest first, by each one's first computed input."""
        while node := self.producers.get(name):
            yield node
            name = self.source_of(node)

    def source_of(self, node: onnx.NodeProto) -> str:
        return next(filter(self.is_computed, node.input), "")

    def before(self, name: str, operators: Collection[str]) -> str:
        """The tensor from which a run of these `operators` makes `name`."""
        for node in self.upstream(name):
            if node.op_type not in operators:
                break
            name = self.source_of(node)
        return name

    def run(self, names: Sequence[str], images: NDArray[Any]) -> list[Any]:
        """Compute any tensors, inner ones too."""
        unique = list(dict.fromkeys(names))
        session = cpu_session(ending_in(self.model, unique))
        values = dict(zip(unique, run_quietly(session, self.input.name, images), strict=True))
        return [values[name] for name in names]

    def shapes(self, image: NDArray[Any]) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        """By running, since shape inference stops at ONNX Runtime's own operators."""
        names = [name for name, node in self.producers.items() if node.domain != "ai.onnx.ml"]
        values = zip(names, self.run(names, image), strict=True)
        return {name: (v.shape, v.dtype) for name, v in values if isinstance(v, np.ndarray)}


def _replace_image_scalers(graph: onnx.GraphProto) -> None:
    """Graphs converted from Core ML start with this operator, which no later opset has."""
    for node in [each for each in graph.node if each.op_type == "ImageScaler"]:
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        [name] = node.output
        for part, default in (("scale", 1), ("bias", 0)):
            values = np.array(given.get(part, default), np.float32).reshape(-1, 1, 1)
            graph.initializer.append(numpy_helper.from_array(values, f"{name}/{part}"))
        scaling = helper.make_node("Mul", [node.input[0], f"{name}/scale"], [f"{name}/scaled"])
        node.CopyFrom(helper.make_node("Add", [f"{name}/scaled", f"{name}/bias"], [name]))
        graph.node.append(scaling)


def _in_order(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime takes nodes in any order, and its tools write them so; onnx's own do not."""
    for value in (*model.graph.output, *model.graph.value_info):
        if not value.type.HasField("tensor_type"):  # onnx_ir cannot read the type of a ZipMap
            value.ClearField("type")
    edited = onnx_ir.from_proto(model)
    edited.graph.sort()
    return onnx_ir.to_proto(edited)


def run_quietly(session: ort.InferenceSession, name: str, images: NDArray[Any]) -> list[Any]:
    """A failure is raised, and so need not be logged too."""
    options = ort.RunOptions()
    options.log_severity_level = FATAL_ONLY
    outputs: list[Any] = session.run(None, {name: images}, options)
    return outputs
