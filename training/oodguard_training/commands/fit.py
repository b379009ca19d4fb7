"""The command `oodguard fit`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from oodguard.text import printable
from oodguard_training.commands.importing import lasting_imports
from oodguard_training.commands.signature import Output, with_options
from oodguard_training.fitting.config import OWN_CLASSIFIER, FitConfig


@with_options(FitConfig)
def fit(
    data: Annotated[
        Path,
        Argument(help="class/image, train|val|test/class/image, a table or a zip.", metavar="DATA"),
    ],
    output: Output,
    classifier: Annotated[
        str | None,
        Option(
            help="An ONNX file, timm:NAME, torchvision:NAME or hf:NAME_OR_FOLDER.",
            rich_help_panel=OWN_CLASSIFIER,
        ),
    ] = None,
    **options: Any,
) -> None:
    """Guard a pretrained backbone, or your own classifier, on a folder of photos."""
    with lasting_imports():
        from oodguard_training.fitting.run import fit as run

    for line in run(classifier, data, output, **options).lines():
        print(printable(line))
