"""The command `oodguard train`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from oodguard.text import printable
from oodguard_training.commands.signature import Output, with_options
from oodguard_training.train.config import Method, TrainConfig


@with_options(TrainConfig)
def train(
    method: Annotated[Method, Argument(help="The training objective.")],
    data: Annotated[
        Path, Argument(help="class/image, a table, a zip, or cifar10, cifar100 or svhn.")
    ],
    output: Output,
    **options: Any,
) -> None:
    """Train a network to classify photos and reject outliers. Run it again to resume."""
    config = TrainConfig(method, data, output, **options)
    from oodguard_training.train.run import train as run

    if summary := run(config):
        for line in summary.lines():
            print(printable(line))
