"""A trunk: the graph `pixels -> features`, whatever network it came from.

Features are one flat row an image: each pooled layer in turn, the network's final features last,
and then a classifier's own logits. The judge that reads them is joined on in ONNX.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import onnx
import torch
from onnx import helper
from torch import Tensor

from oodguard.engine import Engine
from oodguard.errors import UsageError, listing
from oodguard.images import InputSpec, Pixels
from oodguard.options import Device
from oodguard_training.graphs.editing import chain, make_model
from oodguard_training.loading import pixel_batches
from oodguard_training.publish import run_graph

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


class Extractor:
    """Runs a trunk in ONNX Runtime: faster than torch, and the very numbers that are served."""

    def __init__(self, trunk: Trunk, device: Device) -> None:
        self.engine = Engine(trunk.runnable().SerializeToString(), trunk.spec, device)
        self._spec = trunk.spec

    def __call__(self, batches: Iterable[Pixels]) -> Tensor:
        return torch.from_numpy(run_graph(self.engine, batches)[0])

    def photos(self, paths: Sequence[Path], description: str) -> Tensor:
        rows = self(pixel_batches(paths, self._spec, description, self.engine.max_batch))
        if broken := [str(paths[at]) for at in (~rows.isfinite().all(1)).nonzero()[:, 0]]:
            raise UsageError(f"The network's output is not finite on: {listing(broken, 10)}.")
        return rows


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
