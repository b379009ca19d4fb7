"""The command `oodguard recalibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from oodguard.cli.admin import DryRun, State, Url, connect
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
    url: Url = None,
    reject_rate: Annotated[
        float | None, typer.Option(help="The share of in-distribution photos to reject.")
    ] = None,
    confidence: Annotated[
        float | None,
        typer.Option(help="Keep under the reject rate with this probability, not on average."),
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="Set γ by hand.")] = None,
    rollback: Annotated[int | None, typer.Option(help="Return to this revision.")] = None,
    expected_revision: Annotated[
        int | None, typer.Option(help="Change nothing unless this revision is live.")
    ] = None,
    dry_run: DryRun = False,
    state: State = None,
) -> None:
    """Change a running server's γ. The token is OODGUARD_ADMIN_TOKEN, or the generated one."""
    asked = {"reject_rate": reject_rate, "confidence": confidence, "threshold": threshold}
    fields = {name: value for name, value in asked.items() if value is not None}
    if rollback is not None and (fields or folder):
        raise UsageError("--rollback restores a whole revision, and takes no rate, γ or photos.")
    if rollback is None and not fields and folder is None:
        raise UsageError("Give --reject-rate, --threshold, --rollback or a folder of photos.")
    client = connect(url, state)
    fields["dry_run"] = dry_run
    if expected_revision is not None:
        fields["expected_revision"] = expected_revision
    if rollback is not None:
        answer = client.rollback(rollback, fields)
    else:
        answer = client.recalibrate(fields, folder)

    low, high = answer["reject_rate_interval"]
    print("Dry run: nothing was changed." if dry_run else f"Revision {answer['revision']} is live.")
    print(f"Threshold    {answer['threshold']:.6g} (was {answer['previous_threshold']:.6g})")
    print(f"Reject rate  {answer['reject_rate']:.2%}, from {answer['n']} images")
    print(f"True rate    {low:.1%} to {high:.1%} (95% interval)")
