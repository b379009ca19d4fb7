"""The command `oodguard predict`."""

import csv
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from oodguard.errors import OodguardError
from oodguard.options import DEFAULT_TOP_K, Device
from oodguard.sources import find_photos, is_source, shown_path
from oodguard.text import printable, spreadsheet_safe

Row = dict[str, Any]

CSV_COLUMNS = (
    *("path", "label", "confidence", "ood_score", "threshold", "rejected", "p_value"),
    *("model", "revision", "error", "uncertain", "taught_example"),
)


def predict(
    bundle: Annotated[
        str, typer.Argument(help="A bundle's folder, or a shipped one's name.", metavar="BUNDLE")
    ],
    paths: Annotated[
        list[str], typer.Argument(help="Images, folders, zips or tables.", metavar="PATH...")
    ],
    output_format: Annotated[Literal["table", "jsonl", "csv"], typer.Option("--format")] = "table",
    top_k: Annotated[int, typer.Option(min=1, help="Classes in a jsonl line.")] = DEFAULT_TOP_K,
    device: Annotated[Device, typer.Option(help="auto uses CUDA where it works.")] = "auto",
) -> None:
    """Judge images at the bundle's own γ. Exits with 1 if any could not be judged."""
    from oodguard.guard import Guard

    files = [file for path in paths for file in _expand(path)]
    guard = Guard.load(bundle, device)
    if output_format == "table":
        write = _table_writer(guard.manifest.classes)
    else:
        write = _csv_writer() if output_format == "csv" else lambda row: print(json.dumps(row))
    failures = 0
    outcomes = guard.predict_many([path for _, path in files], top_k)
    for (file, _), outcome in zip(files, outcomes, strict=True):
        if isinstance(outcome, OodguardError):
            failures += 1
            write({"path": file, "error": str(outcome), "code": outcome.code})
        else:
            write({"path": file, **outcome.model_dump()})
    if failures:
        print(f"{failures} of {len(files)} images could not be judged.", file=sys.stderr)
        raise typer.Exit(1)


def _expand(given: str) -> Iterator[tuple[str, Path]]:
    """Yield the files that `given` stands for, and their names, which start as it was typed."""
    if not is_source(given):
        yield given, Path(given)
        return
    for path in find_photos(given):
        if (shown := shown_path(path)).is_relative_to(given):
            yield os.path.join(given, shown.relative_to(given)), path  # noqa: PTH118 (keeps "./")
        else:
            yield str(shown), path


def _table_writer(classes: list[str]) -> Callable[[Row], None]:
    # Widths are fixed beforehand so that rows appear as they are judged.
    width = max(len("label"), *(len(printable(name)) for name in classes))
    print(f"verdict   {'label':{width}}  confidence   ood_score   threshold  p_value  path")

    def write(row: Row) -> None:
        if "error" in row:
            print(printable(f"error     {row['path']}: {row['error']}"))
            return
        verdict = "REJECTED" if row["rejected"] else "uncertain" if row["uncertain"] else "accepted"
        print(
            f"{verdict:9} {printable(row['label']):{width}}  "
            f"{row['confidence']:10.3f}  {row['ood_score']:10.5g}  {row['threshold']:10.5g}  "
            f"{row['p_value']:7.4f}  {printable(row['path'])}"
        )

    return write


def _csv_writer() -> Callable[[Row], None]:
    writer = csv.DictWriter(sys.stdout, CSV_COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()

    def cell(value: object) -> object:
        if isinstance(value, bool):
            return json.dumps(value)
        return spreadsheet_safe(printable(value)) if isinstance(value, str) else value

    return lambda row: writer.writerow({name: cell(value) for name, value in row.items()})
