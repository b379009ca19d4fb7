"""The command `oodguard recalibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from oodguard.errors import UsageError


def recalibrate(
    folder: Annotated[
        Path | None,
        typer.Argument(
            help="In-distribution photos that the model was not fitted on. Without it, the "
            "stored scores are used.",
            metavar="[DIR]",
        ),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(help="The server.", envvar="OODGUARD_URL", show_default="this machine's"),
    ] = None,
    reject_rate: Annotated[
        float | None, typer.Option(help="The share of in-distribution photos to reject.")
    ] = None,
    confidence: Annotated[
        float | None,
        typer.Option(help="Keep under the reject rate with this probability, not on average."),
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="Set γ by hand.")] = None,
    rollback: Annotated[int | None, typer.Option(help="Return to this revision.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the effect and change nothing.")
    ] = False,
    state: Annotated[
        str | None, typer.Option(help="The server's state folder, which holds its token.")
    ] = None,
) -> None:
    """Change a running server's γ. The token is OODGUARD_ADMIN_TOKEN, or the generated one."""
    from oodguard.cli.client import AdminClient
    from oodguard.server.settings import load_settings

    asked = {"reject_rate": reject_rate, "confidence": confidence, "threshold": threshold}
    fields = {name: value for name, value in asked.items() if value is not None}
    if rollback is not None and (fields or folder):
        raise UsageError("--rollback restores a whole revision, and takes no rate, γ or photos.")
    if rollback is None and not fields and folder is None:
        raise UsageError("Give --reject-rate, --threshold, --rollback or a folder of photos.")
    client = AdminClient(url, load_settings(**({"state": state} if state else {})))
    if rollback is not None:
        answer = client.rollback(rollback, dry_run=dry_run)
    else:
        answer = client.recalibrate({**fields, "dry_run": dry_run}, folder)

    low, high = answer["reject_rate_interval"]
    print("Dry run: nothing was changed." if dry_run else f"Revision {answer['revision']} is live.")
    print(f"Threshold    {answer['threshold']:.6g} (was {answer['previous_threshold']:.6g})")
    print(f"Reject rate  {answer['reject_rate']:.2%}, from {answer['n']} images")
    print(f"True rate    {low:.1%} to {high:.1%} (95% interval)")
