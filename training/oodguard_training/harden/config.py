"""The options of `harden`."""

from dataclasses import dataclass
from pathlib import Path

from oodguard.errors import UsageError
from oodguard_training.options import Folder, JobConfig, option, pool_option

DATA, TRAINING = "Data", "Training"


@dataclass(frozen=True, kw_only=True)
class HardenConfig(JobConfig):
    outliers: tuple[Path, ...] = pool_option("outliers")
    skip_outliers: Path | None = pool_option("skip_outliers")
    adopt_outliers: Path | None = pool_option("adopt_outliers")
    calibration: Folder | None = option(
        None, "Photos that set γ, in place of a val split.", DATA, metavar="DIR"
    )
    cache: Path | None = pool_option("cache")

    radius: int = option(2, "The radius to train for, in 1/255 levels.", TRAINING, least=1, most=32)
    steps: int = option(5000, "Training steps.", TRAINING, least=1)
    mirror: bool = option(True, "Flip photos left to right; wrong for text.", TRAINING)
    checkpoints: Path | None = option(
        None, "Keep checkpoints here; by default they last until the bundle is written.", TRAINING
    )

    share: float = option(
        0.5, "The certified detector's share of the reject rate.", least=0.05, most=0.95
    )
    reject_rate: float | None = option(None, "For both detectors together; else the bundle's.")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "outliers", tuple(map(Path, self.outliers or ())))
        if not self.outliers:
            raise UsageError(
                "harden trains on outliers: pass --outliers with a folder of photos that show "
                "none of your classes."
            )
