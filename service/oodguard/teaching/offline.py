"""Lessons written into a new bundle."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path

from oodguard.bundle import Bundle
from oodguard.bundle.files import checksum
from oodguard.bundle.manifest import CalibrationRecord, format_version
from oodguard.bundle.writing import calibration_files, check_destination, write_bundle
from oodguard.calibration import Calibration
from oodguard.guard import Guard
from oodguard.options import Device
from oodguard.sources import list_photos
from oodguard.teaching.sources import read_examples, teacher_for
from oodguard.teaching.teacher import Example, Outcome, check_room
from oodguard.text import printable, spreadsheet_safe

Folder = str | os.PathLike[str]


def teach_bundle(
    bundle: Folder,
    photos: Folder,
    output: Folder | None,
    *,
    name: str = "",
    force: bool = False,
    overwrite: bool = False,
    device: Device = "auto",
) -> tuple[Bundle | None, Outcome]:
    """Write a copy of `bundle` that rejects what looks like `photos`. No `output` is a dry run."""
    if output is not None:
        check_destination(Path(output), overwrite=overwrite)
    listed = list_photos(photos, labels=False).photos
    guard = Guard.load(bundle, device)
    teacher = teacher_for(guard, guard.calibration)
    check_room(guard.calibration, len(listed))
    named = [(printable(photo.name), photo.path) for photo in listed]
    outcome = teacher.teach(read_examples(guard, named)[0], name, force=force)
    if output is None:
        return None, outcome
    written = _write(guard.bundle, outcome.calibration, Path(output), overwrite=overwrite)
    write_examples_table(written, outcome.taught)
    return written, outcome


def examples_table(bundle: Bundle) -> Path:
    """It lies beside the bundle, which holds no file's name."""
    return bundle.path.with_name(f"{bundle.path.name}.examples.csv")


def write_examples_table(bundle: Bundle, examples: Sequence[Example]) -> None:
    """Say which file each id stands for. An earlier lesson's rows are kept."""
    with examples_table(bundle).open("a", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(("taught_example", "path"))
        writer.writerows((each.id, spreadsheet_safe(each.name)) for each in examples)


def _write(old: Bundle, calibration: Calibration, output: Path, *, overwrite: bool) -> Bundle:
    manifest = old.manifest
    kept = filter(old.has, manifest.checksums)
    contents = {name: old.read(name) for name in kept} | calibration_files(calibration)
    changes = {
        "format_version": format_version(calibration),
        "name": printable(output.resolve().name),
        "calibration": CalibrationRecord.of(calibration, manifest.calibration.class_counts),
        "checksums": {name: checksum(content) for name, content in contents.items()},
        "provenance": {**manifest.provenance, "command": "teach", "parent_digest": old.digest},
    }
    return write_bundle(output, manifest.model_copy(update=changes), contents, overwrite=overwrite)
