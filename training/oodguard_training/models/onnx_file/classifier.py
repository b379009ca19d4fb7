"""A user's ONNX classifier as a feature extractor. Its nodes, and so its labels, are kept."""

from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import numpy_helper
from torch import Tensor, nn

from oodguard.errors import UsageError, listing
from oodguard.images import InputSpec, Pixels
from oodguard_training.export import editing
from oodguard_training.export.guard import EXACT, FromPixels, check_graph, checking_batch
from oodguard_training.export.tracing import trace
from oodguard_training.models.extractor import FEATURES, FeatureExtractor
from oodguard_training.models.normalisation import Normalisation, Normalise
from oodguard_training.models.onnx_file.feed import Arrange, noise
from oodguard_training.models.onnx_file.graph import Graph, run_quietly
from oodguard_training.models.onnx_file.scores import Tap, find_scores, input_of, last_linear
from oodguard_training.models.onnx_file.tapping import find_stages, tapped
from oodguard_training.models.stages import Taps, choose_stages

# Reading an inner tensor can change which nodes are fused, and so how a quantised graph rounds.
MOST_PROBABILITY_SHIFT = 0.1


class OnnxClassifier:
    def __init__(self, graph: Graph, arrange: Arrange, spec: InputSpec, class_count: int) -> None:
        self._graph, self._arrange, self._spec = graph, arrange, spec
        self._noise = noise(arrange, 1, spec.height, spec.width)
        self._scores = find_scores(graph, self._noise, class_count)
        self._session = editing.cpu_session(tapped(graph, [], self._scores, {}, 1))
        self.output_count = max(self._scores.count, 2)

    def __call__(self, normalised: Tensor) -> Tensor:
        """The logits, one image at a time."""
        rows = self._arrange(normalised).contiguous().numpy()
        name = self._graph.input.name
        answers = [self._session.run(None, {name: row[None]})[0] for row in rows]
        return torch.from_numpy(np.concatenate(answers))

    def extractor(
        self, rule: Normalisation, taps: Taps, told: list[str] | None, samples: Pixels
    ) -> FeatureExtractor:
        graph, spec = self._graph, self._spec
        batch = torch.from_numpy(checking_batch(samples))
        prelude = FromPixels(Normalise(rule))
        arranged = nn.Sequential(prelude, self._arrange)
        shapes = graph.shapes(self._noise)
        stages, last = find_stages(graph, shapes), last_linear(graph, self._scores.logits.name)
        final = [input_of(graph, last)] if last else []
        if unknown := [name for name in told or () if name not in shapes]:
            known = listing(stages + [tap.name for tap in final])
            raise UsageError(f"The graph has no tensor {listing(unknown)}. Its stages: {known}.")
        if not told and not (final and final[0].name in shapes):
            raise UsageError(
                "No last linear layer was found; name the feature tensors with --layers."
            )
        layers = [*map(Tap, told)] if told else [*map(Tap, choose_stages(stages, taps)), *final]

        body = tapped(graph, layers, self._scores, shapes, spec.height / spec.width)
        session, images = editing.cpu_session(body), arranged(batch).contiguous().numpy()
        singly = [run_quietly(session, graph.input.name, image[None]) for image in images]
        *widths, logit_count = [part.shape[1] for part in singly[0][1:]]
        rows = np.concatenate([parts[0] for parts in singly])
        del body.graph.output[1:]
        body.graph.output[0].type.tensor_type.shape.dim[1].dim_value = rows.shape[1]
        is_batched = self._takes_batches(session, images, rows)
        shape = ["batch" if is_batched else 1, *images.shape[1:]]
        kind = graph.input.type.tensor_type.elem_type
        del body.graph.input[:]
        body.graph.input.append(onnx.helper.make_tensor_value_info(graph.input.name, kind, shape))
        whole = editing.chain(
            trace(arranged, {"pixels": batch[:2]}, ["arranged"]),
            body if is_batched else editing.loop_over_batch(body),
            [FEATURES],
        )
        [joined] = editing.cpu_session(whole).run(None, {"pixels": batch.numpy()})
        check_graph(whole, spec, batch.numpy(), {FEATURES: joined}, EXACT)
        shift = torch.from_numpy(joined[:, -logit_count:]).softmax(1) - self(
            prelude(batch)
        ).softmax(1)
        if not shift.abs().max() <= MOST_PROBABILITY_SHIFT:
            raise UsageError("The classifier's predictions change when its graph is joined on.")
        return FeatureExtractor(
            whole, spec, widths, logit_count, None if told else self._weights(last)
        )

    def _takes_batches(self, session: Any, images: NDArray[Any], singly: NDArray[Any]) -> bool:
        """Whether an image's answer is its own, whatever else is in the batch.

        A symbolic batch axis is no proof: a reshape may have 1 built in, and dynamic quantisation
        takes its scale from the whole batch.
        """
        if any(node.op_type.startswith("DynamicQuantize") for node in self._graph.model.graph.node):
            return False
        try:
            rows = run_quietly(session, self._graph.input.name, images)[0]
        except Exception:  # onnxruntime's errors have no base of their own
            return False
        allowed = EXACT * float(np.abs(singly).max()) / 10
        return bool(rows.shape == singly.shape and np.abs(rows - singly).max() <= allowed)

    def _weights(self, last: onnx.NodeProto | None) -> tuple[Tensor, Tensor] | None:
        graph, stored = self._graph.model.graph, self._graph.stored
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
