"""The commands `oodguard teach` and `oodguard lessons`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from oodguard.cli.admin import DryRun, State, Url, connect
from oodguard.errors import UsageError
from oodguard.options import Device
from oodguard.text import printable


def teach(
    places: Annotated[
        list[str],
        typer.Argument(
            help="The photos to reject. With a bundle, a taught copy of it is written; without, "
            "the running server is taught.",
            metavar="[BUNDLE] DIR",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The new bundle.", metavar="NEW")
    ] = None,
    name: Annotated[str, typer.Option(help="What to call the lesson.")] = "",
    force: Annotated[
        bool, typer.Option("--force", help="Teach even the photos that look like a known class.")
    ] = False,
    dry_run: DryRun = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace NEW.")] = False,
    device: Annotated[Device, typer.Option(help="auto uses CUDA where it works.")] = "auto",
    url: Url = None,
    state: State = None,
) -> None:
    """Reject what looks like a few example photos, at the same reject rate."""
    if len(places) == 1 and output is None:
        fields = {"name": name, "force": force, "dry_run": dry_run}
        answer = connect(url, state).teach(fields, Path(places[0]))
        _show_change(answer)
        refused = (f"{each['name']}: {each['reason']}" for each in answer["refused"])
        _show_lesson(answer["lesson"]["id"], len(answer["lesson"]["examples"]), refused)
        return
    if len(places) != 2 or not (output or dry_run):
        raise UsageError(
            "Use `oodguard teach BUNDLE DIR -o NEW`, or `oodguard teach DIR` for a running server."
        )
    from oodguard.teaching.offline import examples_table, teach_bundle

    written, outcome = teach_bundle(
        *(places[0], places[1], None if dry_run else output),
        name=name,
        force=force,
        overwrite=overwrite,
        device=device,
    )
    calibration = outcome.calibration
    print(printable(f"Bundle       {written.path}") if written else "Dry run: nothing was written.")
    _show_threshold(calibration.threshold, calibration.reject_rate)
    _show_lesson(outcome.lesson.id, len(outcome.lesson.examples), map(str, outcome.refused))
    if written:
        print(printable(f"Examples     {examples_table(written)}"))


def lessons(
    remove: Annotated[
        list[str] | None, typer.Option(help="A lesson to remove.", metavar="ID")
    ] = None,
    dry_run: DryRun = False,
    url: Url = None,
    state: State = None,
) -> None:
    """List a running server's lessons, or remove some."""
    client = connect(url, state)
    for lesson_id in remove or ():
        _show_change(client.remove_lesson(lesson_id, dry_run=dry_run))
    if not (listed := client.lessons()):
        print("There are no lessons.")
    for lesson in listed:
        print(printable(f"{lesson['id']}  {lesson['name']}").rstrip())
        for example in lesson["examples"]:
            print(printable(f"    {example['id']}  {example['name'] or '(from the bundle)'}"))


def _show_change(answer: dict[str, Any]) -> None:
    is_live = not answer["dry_run"]
    print(f"Revision {answer['revision']} is live." if is_live else "Dry run: nothing was changed.")
    _show_threshold(answer["threshold"], answer["reject_rate"])


def _show_threshold(threshold: float, reject_rate: float) -> None:
    print(f"Threshold    {threshold:.6g}, to reject {reject_rate:.2%} of familiar photos")


def _show_lesson(lesson_id: str, count: int, refused: Iterable[str]) -> None:
    print(f"Lesson       {lesson_id}, from {count} example{'s' * (count != 1)}")
    for refusal in refused:
        print(printable(f"Refused      {refusal}"))
