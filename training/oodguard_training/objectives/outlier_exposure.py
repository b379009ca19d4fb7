"""Outlier Exposure (Hendrycks et al., 2019): CE + 0.5 U, U(z) = logsumexp(z) - mean(z)."""

from oodguard_training.objectives.base import Objective


class OutlierExposure(Objective):
    """Pushes outliers towards the uniform distribution, which is `Objective`'s own loss."""
