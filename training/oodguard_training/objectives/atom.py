"""ATOM (Chen et al., 2021): NTOM with PGD on a share of the mined outliers."""

from torch import Tensor

from oodguard_training.objectives.ntom import Ntom


class Atom(Ntom):
    """NTOM whose recipe attacks the outliers."""

    def attack_loss(self, outputs: Tensor) -> Tensor:
        # The same sign steps as on the paper's -log p(K+1), whose gradient rounds to zero
        # once the network is sure.
        return self.score(outputs)
