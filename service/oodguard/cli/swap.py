"""The command `oodguard swap`."""

from typing import Annotated

import typer

from oodguard.cli.admin import DryRun, State, Url, connect
from oodguard.errors import UsageError
from oodguard.text import printable


def swap(
    name: Annotated[
        str | None, typer.Argument(help="A bundle in the server's models folder.", metavar="[NAME]")
    ] = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Return to the bundle that the server was started with.")
    ] = False,
    url: Url = None,
    dry_run: DryRun = False,
    state: State = None,
) -> None:
    """Replace a running server's model, on every replica, without dropping a request."""
    if undo == (name is not None):
        raise UsageError("Give a bundle's name, or --undo.")
    answer = connect(url, state).swap(name, dry_run=dry_run)
    outcome = "loads; nothing was changed" if dry_run else f"replaces {answer['previous_model']}"
    print(printable(f"{answer['model']} {outcome}."))
    print(f"Threshold    {answer['threshold']:.6g}, revision {answer['revision']}")
