"""The command `oodguard swap`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from oodguard.cli.admin import DryRun, State, Url, connect
from oodguard.errors import UsageError
from oodguard.text import printable

SAMPLE_ROWS = {"all": "", "known": " labelled as known", "foreign": " labelled as foreign"}


def swap(
    name: Annotated[
        str | None, typer.Argument(help="A bundle in the server's models folder.", metavar="[NAME]")
    ] = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Return to the bundle that the server was started with.")
    ] = False,
    recalibrate: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="First set its γ from these in-distribution photos."),
    ] = None,
    from_sample: Annotated[
        bool,
        typer.Option(
            "--recalibrate-from-sample", help="First set its γ from the labelled review sample."
        ),
    ] = False,
    groups: Annotated[bool, typer.Option(help="Count photos that belong together as one.")] = True,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Discard a γ that was set from photos, or take a new one that lets in far more.",
        ),
    ] = False,
    url: Url = None,
    dry_run: DryRun = False,
    state: State = None,
) -> None:
    """Replace a running server's model, on every replica, without dropping a request."""
    if undo == (name is not None):
        raise UsageError("Give a bundle's name, or --undo.")
    if name == "":
        raise UsageError("The bundle's name is blank.")
    if recalibrate and from_sample:
        raise UsageError("Give --recalibrate or --recalibrate-from-sample, not both.")
    fields = {"dry_run": dry_run, "force": force, "from_sample": from_sample, "groups": groups}
    for line in _describe(connect(url, state).swap(name, fields, recalibrate)):
        print(printable(line))


def _describe(answer: dict[str, Any]) -> Iterator[str]:
    from oodguard.calibration.outliers import describe_accepted  # NumPy is slow to import

    before, after, previous = answer["before"], answer["after"], answer["previous_model"]
    outcome = "loads; nothing was changed" if answer["dry_run"] else f"replaces {previous}"
    yield f"{answer['model']} {outcome}."
    yield f"Threshold    {answer['threshold']:.6g}, revision {answer['revision']}"
    yield f"New γ        {_origin(after)}"
    yield f"{'Live γ' if answer['dry_run'] else 'Earlier γ':13}{_origin(before)}"
    yield f"Lets in      {describe_accepted(after['outliers_accepted'])}"
    lost = dict(answer["dropped"])
    if (by_hand := lost.pop("threshold", None)) is not None:
        yield f"Drops        the γ of {by_hand:.6g} set by hand, which fits {previous} only"
    if lost:
        options = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in lost.items())
        yield f"Drops        what you set. After the swap, run: oodguard recalibrate {options}"
    if answer["sample"]:
        yield from _effect(answer["sample"])
    elif answer["dry_run"]:
        yield "Sample       none, so the effect on traffic is unknown; serve --review keeps one"
    if answer["refusal"]:
        yield f"The swap itself will stop. {answer['refusal']}"


def _origin(state: dict[str, Any]) -> str:
    photos, source = state["from_photos"], f"the bundle's {state['n']} calibration photos"
    if photos:
        kind = "uploaded photos" if photos["source"] == "images" else "photos of the review sample"
        source = f"{state['n']} {kind}, on {photos['created_at'][:10]}"
    promise = f"rejects {state['reject_rate']:.2%} of {source}"
    if state["confidence"] is not None:
        promise += f", with confidence {state['confidence']:g}"
    if state["max_error"] is not None:
        promise += f"; max error {state['max_error']:g}"
    return f"{state['threshold']:.6g} ({state['source']}) {promise}"


def _effect(sample: dict[str, Any]) -> Iterator[str]:
    for key, kind in SAMPLE_ROWS.items():
        if count := sample[key]["images"]:
            before, after = (sample[key][side] / count for side in ("before", "after"))
            heading, shares = "" if kind else "Sample", f"{before:.1%} now, {after:.1%} after"
            yield f"{heading:13}rejected of {count} images{kind}: {shares}"
    yield (
        f"{'':13}{len(sample['newly_rejected'])} newly rejected, {len(sample['newly_accepted'])} "
        f"newly accepted, {len(sample['relabelled'])} accepted as another class"
    )
    if sample["approximate"]:
        yield f"{'':13}approximate: the images were kept at another input size or crop"
