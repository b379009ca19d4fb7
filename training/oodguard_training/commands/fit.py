"""The command `oodguard fit`."""

from pathlib import Path
from typing import Annotated

import typer

from oodguard.options import DEFAULT_REJECT_RATE, Device
from oodguard.text import printable
from oodguard_training.presets import PresetName


def fit(
    data: Annotated[
        Path, typer.Argument(help="class/image, or train|val|test/class/image.", metavar="DATA")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The bundle's folder.")],
    preset: Annotated[
        PresetName,
        typer.Option(help="fast: MobileNetV3-L; balanced and best: DINOv2-S at 140 and 224 px."),
    ] = "best",
    backbone: Annotated[
        str | None, typer.Option(help="Any pretrained timm model, in place of the preset.")
    ] = None,
    size: Annotated[
        int | None, typer.Option(min=16, max=2048, help="The input's side, in pixels.")
    ] = None,
    detector: Annotated[str, typer.Option(help="The OOD score.")] = "mahalanobis",
    reject_rate: Annotated[
        float, typer.Option(help="The share of in-distribution photos to reject.")
    ] = DEFAULT_REJECT_RATE,
    confidence: Annotated[
        float | None,
        typer.Option(help="Keep under the reject rate with this probability, not on average."),
    ] = None,
    device: Annotated[Device, typer.Option(help="auto uses a GPU if there is one.")] = "auto",
    half: Annotated[
        bool, typer.Option("--half", help="Store the weights in half precision.")
    ] = False,
    serving_only: Annotated[
        bool, typer.Option("--serving-only", help="Leave out the torch weights.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an existing bundle.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, help="Decides the calibration split.")] = 0,
) -> None:
    """Fit a classifier and an OOD score on a folder of photos."""
    options = dict(locals())
    from oodguard_training.fit import fit_folder

    for line in fit_folder(**options).lines():
        print(printable(line))
