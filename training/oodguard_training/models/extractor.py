"""A feature extractor: the graph `pixels -> features`, whatever network it came from.

Features are one flat row an image: each pooled layer in turn, the network's final features last,
and then a classifier's own logits. The scoring head that reads them is joined on in ONNX.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from oodguard.errors import BundleError, UsageError
from oodguard.images import InputSpec, Pixels
from oodguard_training.export.guard import EXACT, HALVED, FromPixels, check_graph, checking_batch
from oodguard_training.export.optimize.token_merging import is_plain_transformer
from oodguard_training.export.tracing import ExportError, trace, trace_plain
from oodguard_training.export.transformer import transformer_graph
from oodguard_training.models.hooks import TappedNetwork
from oodguard_training.tensors import to_images

FEATURES = "features"


@dataclass(frozen=True)
class FeatureExtractor:
    graph: onnx.ModelProto
    spec: InputSpec
    widths: list[int]
    logit_count: int = 0
    last_linear: tuple[Tensor, Tensor] | None = None
    """A classifier's weights and bias, from its final features to its logits."""
    network: TappedNetwork | None = None
    """The same function in torch, on images in [0, 1]. An ONNX classifier has none."""
    model_recipe: dict[str, Any] | None = None
    """What rebuilds the network's model with no code of the user's."""
    shortcuts: tuple[str, ...] = ()
    """The lossy steps that made it faster."""
    float_graph: onnx.ModelProto | None = None
    """For an integer graph, its counterpart in floating point, which CUDA runs far faster."""

    def recipe(self) -> dict[str, Any] | None:
        if self.network is None or self.model_recipe is None:
            return None
        rule = asdict(self.network.normalise.rule)
        return {"model": self.model_recipe, "rule": rule, **self.network.arguments()}


def export_extractor(
    network: TappedNetwork,
    spec: InputSpec,
    samples: Pixels,
    *,
    is_classifier: bool,
    model_recipe: dict[str, Any] | None,
) -> FeatureExtractor:
    """Export `network`, and check the graph against it on `samples`."""
    served, batch = FromPixels(network), torch.from_numpy(checking_batch(samples))
    with torch.no_grad():
        parts = network.parts(to_images(batch))
    widths, expected = [part.shape[1] for part in parts], torch.cat(parts, 1).float().numpy()
    if not np.isfinite(expected).all():
        raise UsageError("The network gives numbers that are not finite.")

    def checked(graph: onnx.ModelProto) -> onnx.ModelProto:
        # Where two merges nearly tie, torch and the graph may each take another.
        tolerance = 2 * HALVED if network.merging else EXACT
        check_graph(graph, spec, batch.numpy(), {FEATURES: expected}, tolerance)
        return graph

    def exported() -> onnx.ModelProto:
        if is_plain_transformer(network.model) and network.taps == "detail":
            shape: list[str | int] = ["batch", sum(widths)]
            row = helper.make_tensor_value_info(FEATURES, onnx.TensorProto.FLOAT, shape)
            return checked(transformer_graph(network, spec, row))
        # Only `trace` folds the arithmetic on shapes that attention needs.
        if not is_classifier and not any(isinstance(m, nn.Linear) for m in network.modules()):
            with suppress(ExportError, BundleError):
                return checked(trace_plain(served, {"pixels": batch[:2]}, [FEATURES]))
        return checked(trace(served, {"pixels": batch[:2]}, [FEATURES]))

    last = network.model.get_submodule(network.last) if network.last else None
    return FeatureExtractor(
        exported(),
        spec,
        widths[:-1] if is_classifier else widths,
        logit_count=widths[-1] if is_classifier else 0,
        last_linear=_weight_and_bias(last) if isinstance(last, nn.Linear | nn.Conv2d) else None,
        network=network,
        model_recipe=model_recipe,
    )


def _weight_and_bias(layer: nn.Linear | nn.Conv2d) -> tuple[Tensor, Tensor]:
    weight = layer.weight.detach().flatten(2).sum(2) if layer.weight.ndim > 2 else layer.weight.data
    return weight, torch.zeros(len(weight)) if layer.bias is None else layer.bias.data
