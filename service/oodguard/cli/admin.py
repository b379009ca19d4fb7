"""What the commands that change a running server have in common."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from oodguard.cli.client import AdminClient

Url = Annotated[
    str | None,
    typer.Option(help="The server.", envvar="OODGUARD_URL", show_default="this machine's"),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the effect and change nothing.")]
State = Annotated[
    str | None, typer.Option(help="The server's state folder, which holds its token.")
]


def connect(url: str | None, state: str | None) -> AdminClient:
    from oodguard.cli.client import AdminClient
    from oodguard.server.settings import load_settings

    return AdminClient(url, load_settings(**({"state": state} if state else {})))
