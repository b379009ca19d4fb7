"""Virtual-logit matching (Wang et al. 2022).

    s = a |P (h - o)| - logsumexp(z),  o = -pinv(W) b

P projects off the principal directions of the training features, and a makes that norm as large
as the top logit on average.
"""

import torch
from torch import Tensor

from oodguard.errors import UsageError
from oodguard_training.detectors.base import (
    NO_INPUTS,
    Detector,
    Features,
    FitInputs,
)

MOST_PRINCIPAL_DIRECTIONS = 256


class VirtualLogit(Detector):
    origin: Tensor
    principal: Tensor
    scale: Tensor

    def fit(self, features: Features, labels: Tensor, inputs: FitInputs = NO_INPUTS) -> None:
        if inputs.last_linear is None:
            raise UsageError("vim needs the classifier's last linear layer, which was not found.")
        weight, bias = (part.double() for part in inputs.last_linear)
        origin = -torch.linalg.pinv(weight, rtol=1e-5) @ bias
        shifted = features.head_input - origin.float()
        # Half of what the photos span, so that they keep a residual to scale by.
        count = min(MOST_PRINCIPAL_DIRECTIONS, min(shifted.shape) // 2)
        axes = torch.linalg.eigh(shifted.double().T @ shifted.double())[1]
        self.keep(origin=origin, principal=axes[:, -count:])
        top_logit = features.logits.amax(1).mean()
        self.keep(scale=top_logit.abs() / self._residual(features).mean())

    def forward(self, features: Features) -> Tensor:
        return self.scale * self._residual(features) - features.logits.logsumexp(1)

    def _residual(self, features: Features) -> Tensor:
        shifted = features.head_input - self.origin
        return (shifted - shifted @ self.principal @ self.principal.T).square().sum(1).sqrt()
