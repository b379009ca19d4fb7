"""`oodguard train`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from oodguard.options import DEFAULT_REJECT_RATE, Device

Method = Literal[
    "atom", "ntom", "oe", "sofl", "ceda", "acet", "ccu", "rowl", "rotation", "standard"
]
DATA, NETWORK, RECIPE, RUN = "Data", "Network", "Recipe", "Run"


def _option(panel: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **limits)


def train(
    method: Annotated[Method, typer.Argument(help="The training objective.")],
    data: Annotated[
        Path, typer.Argument(help="A folder of class/image, or cifar10, cifar100 or svhn.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The bundle to write.")],
    outliers: Annotated[
        list[Path] | None,
        _option(DATA, "Photos of none of your classes: a folder or a named set. Repeatable."),
    ] = None,
    skip_outliers: Annotated[
        Path | None, _option(DATA, "A text file of outlier subfolders to leave out, one a line.")
    ] = None,
    adopt_outliers: Annotated[
        Path | None,
        _option(DATA, "A text file of outlier subfolders to train on as yours: class/subfolder."),
    ] = None,
    size: Annotated[
        int | None,
        _option(DATA, "The served input's side; by default 128, or 32 for CIFAR networks.", min=1),
    ] = None,
    network: Annotated[
        str | None,
        _option(
            NETWORK,
            "tiny, small, densenet-bc-100, wrn-40-2, wrn-40-4 or a timm model. By default "
            "ViT-Tiny, whose weights are downloaded; the paper's network in its recipe.",
        ),
    ] = None,
    pretrained: Annotated[
        bool | None,
        _option(NETWORK, "timm models start pretrained.", "--pretrained/--from-scratch"),
    ] = None,
    network_size: Annotated[
        int | None, _option(NETWORK, "The side to which the graph resizes its input.", min=1)
    ] = None,
    sentinel_epochs: Annotated[
        float | None,
        _option(
            NETWORK,
            "Join on a small network trained against attacks for this long; 0 for none. "
            "atom on a pretrained network has one by default.",
            min=0,
        ),
    ] = None,
    recipe: Annotated[
        Literal["default", "paper"], _option(RECIPE, "Our best, or the published one.")
    ] = "default",
    epochs: Annotated[float | None, _option(RECIPE, "Passes over the photos.")] = None,
    batch_size: Annotated[
        int | None, _option(RECIPE, "Photos a step, over all processes; outliers scale.", min=2)
    ] = None,
    learning_rate: Annotated[float | None, _option(RECIPE, "The peak learning rate.")] = None,
    candidates: Annotated[
        int | None, _option(RECIPE, "Outliers scored for each one kept; 1 is no mining.", min=1)
    ] = None,
    quantile: Annotated[
        float | None, _option(RECIPE, "q: the share of hardest candidates to pass over.")
    ] = None,
    mirror: Annotated[
        bool | None,
        _option(RECIPE, "Flip photos left to right; wrong for text.", "--mirror/--no-mirror"),
    ] = None,
    reject_rate: Annotated[
        float, _option(RUN, "The share of your own photos to reject.")
    ] = DEFAULT_REJECT_RATE,
    seed: Annotated[int, _option(RUN, "Decides the split and all training.", min=0)] = 0,
    device: Annotated[Device, _option(RUN, "Where to train.")] = "auto",
    cache: Annotated[
        Path | None, _option(RUN, "For decoded pixels; by default ~/.cache/oodguard.")
    ] = None,
    checkpoints: Annotated[
        Path | None,
        _option(RUN, "Keep checkpoints here; by default they last until the bundle is written."),
    ] = None,
    half: Annotated[bool, _option(RUN, "Store weights in half precision.", "--half")] = False,
    overwrite: Annotated[bool, _option(RUN, "Replace an existing bundle.", "--overwrite")] = False,
) -> None:
    """Train a network to classify photos and reject outliers. Run it again to resume."""
    options = {**locals(), "outliers": tuple(outliers or ())}
    from oodguard_training import train as job
    from oodguard_training.trainer.plan import Request

    job.train(Request(**options))
