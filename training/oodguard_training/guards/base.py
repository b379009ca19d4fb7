"""What every guard offers in torch."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from oodguard.images import InputSpec


@dataclass(frozen=True)
class Stages:
    """`read` maps images in [0, 1] to each named layer, pooled, and then the final features."""

    names: list[str]
    read: Callable[[Tensor], list[Tensor]]


class TorchGuard(nn.Module):
    """Maps images in [0, 1] to class logits and an OOD score."""

    def logits(self, images: Tensor) -> Tensor:
        """Without the cost of the score."""
        raise NotImplementedError

    def stages(self, spec: InputSpec) -> Stages:
        """The layers of the network that gives the label."""
        raise NotImplementedError
