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
            help="In-distribution photos that the model was not fitted on: a folder, a table or "
            "a zip. Without it, the stored scores are used.",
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
    max_error: Annotated[
        float | None,
        typer.Option(
            help="The most wrong labels among answers that are neither rejected nor uncertain, "
            "going by DIR/CLASS/ or the stored labelled photos. 1 lifts the bound."
        ),
    ] = None,
    groups: Annotated[bool, typer.Option(help="Count photos that belong together as one.")] = True,
    force: Annotated[
        bool, typer.Option("--force", help="Take γ from DIR even if it lets in far more.")
    ] = False,
    rollback: Annotated[int | None, typer.Option(help="Return to this revision.")] = None,
    expected_revision: Annotated[
        int | None, typer.Option(help="Change nothing unless this revision is live.")
    ] = None,
    dry_run: DryRun = False,
    state: State = None,
) -> None:
    """Change a running server's γ. The token is OODGUARD_ADMIN_TOKEN, or the generated one."""
    asked = {"reject_rate": reject_rate, "confidence": confidence, "threshold": threshold}
    asked["max_error"] = max_error
    fields = {name: value for name, value in asked.items() if value is not None}
    if rollback is not None and (fields or folder):
        raise UsageError("--rollback restores a whole revision, and takes no rate, γ or photos.")
    if rollback is None and not fields and folder is None:
        raise UsageError(
            "Give --reject-rate, --threshold, --max-error, --rollback or a folder of photos."
        )
    client = connect(url, state)
    fields["dry_run"] = dry_run
    if folder is not None:
        fields |= {"force": force, "groups": groups}
    if expected_revision is not None:
        fields["expected_revision"] = expected_revision
    if rollback is not None:
        answer = client.rollback(rollback, fields)
    else:
        answer = client.recalibrate(fields, folder)

    from oodguard.calibration.outliers import describe_accepted  # NumPy is slow to import

    low, high = answer["reject_rate_interval"]
    print("Dry run: nothing was changed." if dry_run else f"Revision {answer['revision']} is live.")
    print(f"Threshold    {answer['threshold']:.6g} (was {answer['previous_threshold']:.6g})")
    print(f"Reject rate  {answer['reject_rate']:.2%}, from {answer['n']} images")
    approximate = f"; approximate, from {answer['groups']} groups" if answer["groups"] else ""
    print(f"True rate    {low:.1%} to {high:.1%} (95% interval{approximate})")
    print(f"Lets in      {describe_accepted(answer['outliers_accepted'])}")
    print(f"Let in       {describe_accepted(answer['previous_outliers_accepted'])}, before")
    if answer["uncertain_rate"] is not None:
        print(
            f"Uncertain    {answer['uncertain_rate']:.0%} of accepted photos, so that at most "
            f"{answer['max_error'] * 100:g}% of the rest are wrong"
        )
