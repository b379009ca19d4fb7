"""Plain cross-entropy, scored by the maximum softmax probability (Hendrycks and Gimpel, 2017)."""

from oodguard_training.objectives.base import Objective


class Standard(Objective):
    """The baseline: it sees no outliers."""

    outliers = "unused"
