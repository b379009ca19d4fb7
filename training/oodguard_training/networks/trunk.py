"""A trunk: the graph `pixels -> features`, whatever network it came from.

Features are one flat row an image: each pooled layer in turn, the network's final features last,
and then a classifier's own logits. The judge that reads them is joined on in ONNX.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import onnx
from onnx import helper
from torch import Tensor

from oodguard.images import InputSpec
from oodguard_training.graphs.editing import chain, make_model

if TYPE_CHECKING:
    from oodguard_training.networks.tapped import TappedNetwork

FEATURES = "features"

Taps = Literal["final", "detail", "stages"]
"""What a detector reads: the final features alone, one earlier layer too, or every stage."""


@dataclass(frozen=True)
class Trunk:
    graph: onnx.ModelProto
    spec: InputSpec
    widths: list[int]
    logit_count: int = 0
    last_linear: tuple[Tensor, Tensor] | None = None
    """A classifier's weights and bias, from its final features to its logits."""
    network: "TappedNetwork | None" = None
    """The same function in torch, on images in [0, 1]."""
    recipe: dict[str, Any] | None = None
    """What rebuilds `network` with no code of the user's."""
    shortcuts: tuple[str, ...] = ()
    """The lossy steps that made it faster."""
    twin: onnx.ModelProto | None = None
    """For an integer graph, its counterpart in floating point, which CUDA runs far faster."""

    def runnable(self) -> onnx.ModelProto:
        """Give the features the names that the engine asks of every graph."""
        row = feature_row(sum(self.widths) + self.logit_count)
        nodes = [
            helper.make_node("Identity", [FEATURES], ["logits"]),
            helper.make_node("Einsum", [FEATURES], ["score"], equation="nw->n"),
        ]
        outputs = [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
            for name in ("logits", "score")
        ]
        return chain(
            self.graph, make_model(helper.make_graph(nodes, "end", [row], outputs)), "end/"
        )


def feature_row(width: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(FEATURES, onnx.TensorProto.FLOAT, ["batch", width])


def evenly_spaced(stages: list[str], most: int) -> list[str]:
    """Keep at most `most` stages, the last among them."""
    if len(stages) <= most:
        return stages
    return [stages[(index + 1) * len(stages) // most - 1] for index in range(most)]


def choose_stages(stages: list[str], taps: Taps) -> list[str]:
    """The last stage is left out, since the final features are made from it."""
    if taps == "final":
        return []
    return stages[-2:-1] if taps == "detail" else evenly_spaced(stages[:-1], 4)
