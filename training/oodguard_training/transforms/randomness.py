"""Seeded draws that land on the images' device, wherever the generator lives."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Draw:
    """A source of random tensors for one device. With no generator, torch's own is used."""

    generator: torch.Generator | None
    device: torch.device

    @property
    def _origin(self) -> torch.device:
        return self.device if self.generator is None else self.generator.device

    def uniform(self, shape: Sequence[int], low: float = 0.0, high: float = 1.0) -> Tensor:
        unit = torch.rand(tuple(shape), generator=self.generator, device=self._origin)
        return low + (high - low) * unit.to(self.device)

    def normal(self, shape: Sequence[int], mean: float = 0.0, deviation: float = 1.0) -> Tensor:
        unit = torch.randn(tuple(shape), generator=self.generator, device=self._origin)
        return mean + deviation * unit.to(self.device)

    def integers(self, shape: Sequence[int], low: int, high: int) -> Tensor:
        """Whole numbers from `low` up to, but not including, `high`."""
        values = torch.randint(
            low, high, tuple(shape), generator=self.generator, device=self._origin
        )
        return values.to(self.device)

    def signs(self, shape: Sequence[int]) -> Tensor:
        return 2.0 * self.integers(shape, 0, 2) - 1.0

    def poisson(self, rates: Tensor) -> Tensor:
        return torch.poisson(rates.to(self._origin), self.generator).to(self.device)
