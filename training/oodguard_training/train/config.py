"""The options of `train`."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal, get_args

from oodguard.errors import UsageError
from oodguard_training.options import BundleConfig, option, pool_option

Method = Literal[
    "atom", "ntom", "oe", "sofl", "ceda", "acet", "ccu", "rowl", "rotation", "standard"
]
DATA, NETWORK, RECIPE = "Data", "Network", "Recipe"


@dataclass(frozen=True)
class TrainConfig(BundleConfig):
    """None leaves the choice to the recipe."""

    method: Method
    data: Path
    output: Path
    outliers: tuple[Path, ...] = pool_option("outliers")
    skip_outliers: Path | None = pool_option("skip_outliers")
    _: KW_ONLY
    adopt_outliers: Path | None = pool_option("adopt_outliers")
    size: int | None = option(
        None, "The served input's side; by default 128, or 32 for CIFAR networks.", DATA, least=16
    )
    cache: Path | None = pool_option("cache")

    network: str | None = option(
        None,
        "tiny, small, densenet-bc-100, wrn-40-2, wrn-40-4 or a timm model. By default ViT-Tiny, "
        "whose weights are downloaded; the paper's network in its recipe.",
        NETWORK,
    )
    pretrained: bool | None = option(
        None, "timm models start pretrained.", NETWORK, flags="--pretrained/--from-scratch"
    )
    network_size: int | None = option(
        None, "The side to which the graph resizes its input.", NETWORK, least=16
    )
    sentinel_epochs: float | None = option(
        None,
        "Join on a small network trained against attacks for this long; 0 for none. atom on a "
        "pretrained network has one by default.",
        NETWORK,
        least=0,
    )

    recipe: Literal["default", "paper"] = option(
        "default", "Our best, or the published one.", RECIPE
    )
    epochs: float | None = option(None, "Passes over the photos.", RECIPE)
    batch_size: int | None = option(
        None, "Photos a step, over all processes; outliers scale.", RECIPE, least=2
    )
    learning_rate: float | None = option(None, "The peak learning rate.", RECIPE)
    candidates: int | None = option(
        None, "Outliers scored for each one kept; 1 is no mining.", RECIPE, least=1
    )
    quantile: float | None = option(
        None, "q: the share of hardest candidates to pass over.", RECIPE
    )
    mirror: bool | None = option(None, "Flip photos left to right; wrong for text.", RECIPE)
    checkpoints: Path | None = option(
        None, "Keep checkpoints here; by default they last until the bundle is written.", RECIPE
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "outliers", tuple(self.outliers or ()))
        if self.method not in get_args(Method):
            choices = ", ".join(get_args(Method))
            raise UsageError(f"There is no method {self.method!r}: choose {choices}.")
