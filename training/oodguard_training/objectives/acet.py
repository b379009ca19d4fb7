"""ACET (Hein et al., 2019), as ATOM's authors ran it: CE + U at the worst point near an outlier."""

from oodguard_training.objectives.outlier_exposure import OutlierExposure


class Acet(OutlierExposure):
    """Outlier Exposure whose recipe attacks the outliers. With no pool, it attacks noise."""

    outliers = "optional"
