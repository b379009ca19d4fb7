"""The command `oodguard harden`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from oodguard.text import printable
from oodguard_training.commands.signature import Output, with_options
from oodguard_training.harden.config import HardenConfig


@with_options(HardenConfig)
def harden(
    bundle: Annotated[
        str, Argument(help="A bundle's folder, or a shipped bundle's name.", metavar="BUNDLE")
    ],
    data: Annotated[
        Path, Argument(help="Photos of its classes, such as it was fitted on.", metavar="DATA")
    ],
    output: Output,
    **options: Any,
) -> None:
    """Join on a detector whose rejections can be proven to withstand attacks. It resumes."""
    config = HardenConfig(**options)
    from oodguard_training.harden.run import harden as run

    for line in run(bundle, data, output, config).lines():
        print(printable(line))
