"""A user's ONNX classifier as a feature extractor. Its nodes, and so its labels, are kept."""

from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, inliner, numpy_helper, shape_inference
from torch import Tensor, nn

from oodguard.errors import UsageError, listing
from oodguard.images import InputSpec, Pixels
from oodguard_training.export import editing
from oodguard_training.export.guard import EXACT, FromPixels, check_graph, checking_batch
from oodguard_training.export.tracing import trace
from oodguard_training.models.extractor import FEATURES, FeatureExtractor
from oodguard_training.models.normalisation import Normalisation, Normalise
from oodguard_training.models.stages import Taps, choose_stages
from oodguard_training.tensors import to_images

TORCH_TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.UINT8: torch.uint8,
}
SOFTMAXES = ("Softmax", "LogSoftmax")
LINEAR = ("Gemm", "MatMul", "Conv", "MatMulInteger", "QLinearMatMul", "QGemm")
PASSING = ("Identity", "Cast", "Flatten", "Reshape", "Squeeze")


class OnnxClassifier:
    def __init__(self, path: Path) -> None:
        try:
            self._model = inliner.inline_local_functions(onnx.load(path))
            self._session = editing.cpu_session(self._model)
        except Exception as error:  # protobuf, onnx and onnxruntime each have their own errors
            raise UsageError(f"{path} is not an ONNX model that can be run: {error}") from error
        graph = self._model.graph
        weights = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in weights]
        tensor = inputs[0].type.tensor_type if inputs else onnx.TypeProto.Tensor()
        sides = [dimension.dim_value or None for dimension in tensor.shape.dim]
        if len(inputs) != 1 or len(sides) != 4 or 3 not in (sides[1], sides[3]):
            raise UsageError(f"{path} must take one RGB input, [N, 3, H, W] or [N, H, W, 3].")
        if tensor.elem_type not in TORCH_TYPES or sides[0] not in (None, 1, -1):
            raise UsageError(f"{path} must take float or uint8, in batches of any size or of 1.")
        self._input, self._one_at_a_time = inputs[0], sides[0] == 1
        self._type, self._channels_last = TORCH_TYPES[tensor.elem_type], sides[1] != 3
        height, width = sides[1:3] if self._channels_last else sides[2:]
        self.size = (height, width) if height and width and min(height, width) > 0 else None
        self.takes_bytes = self._type == torch.uint8

    def __call__(self, normalised: Tensor) -> Tensor:
        """Run the user's file as it is."""
        rows = _Arrange(self._channels_last, self._type)(normalised).numpy()
        answers = [self._session.run(None, {self._input.name: row[None]})[0] for row in rows]
        return torch.from_numpy(np.stack(answers)).flatten(1).float()

    def extractor(
        self,
        rule: Normalisation,
        spec: InputSpec,
        taps: Taps,
        told: list[str] | None,
        samples: Pixels,
    ) -> FeatureExtractor:
        batch = torch.from_numpy(checking_batch(samples))
        prelude = FromPixels(Normalise(rule))
        arranged = nn.Sequential(prelude, _Arrange(self._channels_last, self._type))
        shapes = self._shapes(list(arranged(batch[:1]).shape))
        logits = self._logits()
        last = self._last_linear(logits)
        if unknown := [name for name in told or () if name not in shapes]:
            known = listing(_stages(shapes) + ([last.input[0]] if last else []))
            raise UsageError(f"The graph has no tensor {listing(unknown)}. Its stages: {known}.")
        if not told and last is None:
            raise UsageError(
                "No last linear layer was found; name the feature tensors with --layers."
            )
        layers = told or [*choose_stages(_stages(shapes), taps), last.input[0]]  # type: ignore[union-attr]

        body = self._ending_in(layers, logits, shapes)
        row = {self._input.name: arranged(batch[:1]).numpy()}
        *widths, logit_count = [
            part.shape[1] for part in editing.cpu_session(body).run(None, row)[1:]
        ]
        del body.graph.output[1:]
        body.graph.output[0].type.tensor_type.shape.dim[1].dim_value = sum(widths) + logit_count
        if self._one_at_a_time:
            for dimension, side in zip(
                body.graph.input[0].type.tensor_type.shape.dim,
                row[self._input.name].shape,
                strict=True,
            ):
                dimension.dim_value = side
            body = editing.loop_over_batch(body)
        graph = editing.chain(
            trace(arranged, {"pixels": batch[:2]}, ["arranged"]), body, [FEATURES]
        )
        extractor = FeatureExtractor(
            graph, spec, widths, logit_count, None if told else self._weights(last)
        )
        self._check(extractor, batch, rule)
        return extractor

    def _check(self, extractor: FeatureExtractor, batch: Tensor, rule: Normalisation) -> None:
        [rows] = editing.cpu_session(extractor.graph).run(None, {"pixels": batch.numpy()})
        check_graph(extractor.graph, extractor.spec, batch.numpy(), {FEATURES: rows}, EXACT)
        theirs = self(Normalise(rule)(to_images(batch))).argmax(1).numpy()
        if not np.array_equal(rows[:, -extractor.logit_count :].argmax(1), theirs):
            raise UsageError("The classifier's predictions change when its graph is joined on.")

    def _shapes(self, input_shape: list[int]) -> dict[str, list[int]]:
        """Infer the shape of each computed tensor for one image, in the order of the nodes."""
        sized = onnx.ModelProto()
        sized.CopyFrom(self._model)
        source = next(value for value in sized.graph.input if value.name == self._input.name)
        for dimension, side in zip(source.type.tensor_type.shape.dim, input_shape, strict=True):
            dimension.dim_value = side
        del sized.graph.value_info[:]
        graph = shape_inference.infer_shapes(sized, data_prop=True).graph
        known = {
            value.name: [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
            for value in (*graph.value_info, *graph.output)
        }
        return {name: known.get(name, []) for node in graph.node for name in node.output[:1]}

    def _producer(self, name: str) -> onnx.NodeProto | None:
        return next((node for node in self._model.graph.node if name in node.output), None)

    def _logits(self) -> str:
        """Name the first output, or what it was before a closing softmax."""
        name: str = self._model.graph.output[0].name
        node = self._producer(name)
        while node is not None and node.op_type in PASSING:
            node = self._producer(node.input[0])
        return node.input[0] if node is not None and node.op_type in SOFTMAXES else name

    def _last_linear(self, logits: str) -> onnx.NodeProto | None:
        node = self._producer(logits)
        while node is not None and node.op_type not in LINEAR:
            node = next(filter(None, map(self._producer, node.input)), None)
        return node

    def _weights(self, last: onnx.NodeProto | None) -> tuple[Tensor, Tensor] | None:
        graph = self._model.graph
        stored = {tensor.name: tensor for tensor in graph.initializer}
        if last is None or last.op_type not in ("Gemm", "MatMul") or last.input[1] not in stored:
            return None
        adds = [n for n in graph.node if n.op_type == "Add" and last.output[0] in n.input]
        biases = [
            name for name in (*last.input[2:], *(adds[0].input if adds else ())) if name in stored
        ]
        weight, *bias = (
            torch.tensor(numpy_helper.to_array(stored[name])).float()
            for name in (last.input[1], *biases[:1])
        )
        transposed = any(each.name == "transB" and each.i for each in last.attribute)
        weight = weight if transposed else weight.T
        return weight, bias[0].flatten() if bias else torch.zeros(len(weight))

    def _ending_in(
        self, layers: list[str], logits: str, shapes: dict[str, list[int]]
    ) -> onnx.ModelProto:
        """Copy the graph, with the row of features as its first output and the parts after it."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graph, parts = model.graph, []
        # Outputs keep their names when the opset is converted; inner tensors may not.
        del graph.input[:], graph.output[:]
        graph.input.append(self._input)
        for index, name in enumerate([*layers, logits]):
            tapped = f"tapped/{index}"
            graph.node.append(helper.make_node("Cast", [name], [tapped], to=TensorProto.FLOAT))
            graph.output.append(helper.make_tensor_value_info(tapped, TensorProto.FLOAT, None))
        model.ir_version = max(model.ir_version, editing.IR_VERSION)
        model = editing.at_opset(model, editing.OPSET)
        graph = model.graph
        for index, name in enumerate([*layers, logits]):
            tapped, axes = f"tapped/{index}", _spatial_axes(shapes[name])
            if axes:
                graph.initializer.append(numpy_helper.from_array(np.array(axes), f"{tapped}/axes"))
                mean = helper.make_node(
                    "ReduceMean", [tapped, f"{tapped}/axes"], [f"{tapped}/mean"]
                )
                graph.node.append(mean)
            parts.append(f"{tapped}/row")
            graph.node.append(
                helper.make_node("Flatten", [f"{tapped}/mean" if axes else tapped], parts[-1:])
            )
        graph.node.append(helper.make_node("Concat", parts, ["tapped/all"], axis=1))
        del graph.output[:], graph.value_info[:]
        for name in ("tapped/all", *parts):
            graph.output.append(
                helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None])
            )
        editing.strip_metadata(model)
        return model


class _Arrange(nn.Module):
    def __init__(self, channels_last: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.channels_last, self.dtype = channels_last, dtype

    def forward(self, images: Tensor) -> Tensor:
        images = images.permute(0, 2, 3, 1) if self.channels_last else images
        return (images if self.dtype.is_floating_point else images.round()).to(self.dtype)


def _spatial_axes(shape: list[int]) -> list[int]:
    if len(shape) == 4:
        return [1, 2] if shape[1] == shape[2] != shape[3] else [2, 3]
    return [1] if len(shape) == 3 else []


def _stages(shapes: dict[str, list[int]]) -> list[str]:
    """Name the last map at each resolution."""
    maps = {name: shape for name, shape in shapes.items() if len(shape) == 4 and shape[0] == 1}
    last_at = {shape[2]: name for name, shape in maps.items() if shape[2] > 1}
    return [name for name in maps if name in last_at.values()]
