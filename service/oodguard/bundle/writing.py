"""Writing a bundle, whole or not at all."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from oodguard.atomic import replacing
from oodguard.bundle.files import (
    ANSWERS,
    LESSONS,
    MANIFEST,
    MODEL,
    OPTIONAL,
    SCORES,
    TAUGHT_SCORE,
    array_file,
)
from oodguard.bundle.manifest import Manifest
from oodguard.bundle.reading import Bundle
from oodguard.calibration import Calibration
from oodguard.errors import BundleError


def check_destination(path: Path, *, overwrite: bool) -> None:
    """Raise unless a bundle can be written at `path`. Call it before any long work."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        if not ((path / MANIFEST).is_file() and (path / MODEL).is_file()):
            raise BundleError(f"{path} exists and is not a bundle; choose another output folder.")
        if not overwrite:
            raise BundleError(f"The bundle {path} exists; pass --overwrite to replace it.")
    parent = next(folder for folder in path.resolve().parents if folder.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise BundleError(f"{path} cannot be written: {parent} is not a writable folder.")


def calibration_files(calibration: Calibration) -> dict[str, bytes]:
    files = {
        SCORES: array_file(calibration.scores),
        ANSWERS: array_file(calibration.errors.answers),
    }
    if taught := calibration.taught:
        files |= {LESSONS: taught.to_file(), TAUGHT_SCORE: taught.packed_score.read()}
    return files


def write_bundle(
    path: Path, manifest: Manifest, files: Mapping[str, bytes], *, overwrite: bool
) -> Bundle:
    """Write a whole bundle or nothing: it is built beside `path`, then renamed into place."""
    check_destination(path, overwrite=overwrite)
    target = path.resolve()
    contents = {**files, MANIFEST: (manifest.model_dump_json(indent=2) + "\n").encode()}
    try:
        with replacing(target) as draft:
            if target.exists():  # keep what the user put there, such as a model card
                own = {*contents, *OPTIONAL}
                shutil.copytree(
                    target, draft, True, lambda folder, _: own if Path(folder) == target else ()
                )
            draft.mkdir(exist_ok=True)
            for name, content in contents.items():
                (draft / name).write_bytes(content)
            written = Bundle.open(draft)
    except OSError as error:
        raise BundleError(f"{path} cannot be written: {error}.") from error
    return replace(written, path=target)
