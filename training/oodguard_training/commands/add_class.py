"""The command `oodguard add-class`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from oodguard.options import Device
from oodguard.text import printable


def add_class(
    bundle: Annotated[str, Argument(help="A bundle made by fit.", metavar="BUNDLE")],
    data: Annotated[Path, Argument(help="class/image, or the images of one class.", metavar="DIR")],
    output: Annotated[Path, Option("--output", "-o", help="The new bundle's folder.")],
    reject_rate: Annotated[float | None, Option(help="Else the old bundle's.")] = None,
    device: Annotated[Device, Option(help="auto uses a GPU if there is one.")] = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing bundle.")] = False,
    seed: Annotated[int, Option(min=0, help="Decides which new photos calibrate.")] = 0,
) -> None:
    """Add classes from a few photos, without the old photos and with no training."""
    options = dict(locals())
    from oodguard_training.fitting.add_class import add_class as run

    for line in run(**options).lines():
        print(printable(line))
