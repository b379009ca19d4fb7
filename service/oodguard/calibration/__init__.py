"""Setting γ from held-out photos, and checking both what it rejects and what it lets in."""

from oodguard.calibration.conformal import Calibration, highest_rate, images_needed, threshold_rank

__all__ = ["Calibration", "highest_rate", "images_needed", "threshold_rank"]
