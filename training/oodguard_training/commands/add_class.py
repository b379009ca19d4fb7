"""The command `oodguard add-class`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from oodguard.text import printable
from oodguard_training.commands.importing import lasting_imports
from oodguard_training.commands.signature import Output, with_options
from oodguard_training.fitting.config import AddClassConfig


@with_options(AddClassConfig)
def add_class(
    bundle: Annotated[str, Argument(help="A bundle made by fit.", metavar="BUNDLE")],
    data: Annotated[
        Path, Argument(help="class/image, one class's images, a table or a zip.", metavar="DIR")
    ],
    output: Output,
    **options: Any,
) -> None:
    """Add classes from a few photos, without the old photos and with no training."""
    with lasting_imports():
        from oodguard_training.fitting.add_class import add_class as run

    for line in run(bundle, data, output, AddClassConfig(**options)).lines():
        print(printable(line))
