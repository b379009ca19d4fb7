"""CEDA (Hein et al., 2019): CE + max_k log p_k(u) on noise images u."""

from torch import Tensor

from oodguard_training.objectives.base import Objective


class Ceda(Objective):
    """Lowers the top confidence on noise, or on a pool of outliers if one is given."""

    outliers = "optional"

    def outlier_loss(self, outputs: Tensor) -> Tensor:
        return outputs.log_softmax(dim=1).amax(dim=1)
