"""ATOM for a network that only rejects: the same loss, with the labels' part scaled down."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from oodguard_training.objectives.atom import Atom
from oodguard_training.objectives.base import Batch

LABEL_WEIGHT = 0.3


class Sentinel(Atom):
    """Its labels are never served. They shape its features, but must not use up its weights."""

    def loss(self, network: nn.Module, batch: Batch, outlier_weight: float) -> Tensor:
        outputs = network(torch.cat([batch.inliers, batch.outliers]))
        inside, outside = outputs.split([len(batch.inliers), len(batch.outliers)])
        labelling = functional.cross_entropy(inside[:, : self.classes], batch.labels)
        accepting = functional.softplus(self.score(inside)).mean()
        rejecting = self.outlier_loss(outside).mean()
        return LABEL_WEIGHT * labelling + accepting + outlier_weight * rejecting
