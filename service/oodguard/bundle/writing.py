"""Writing a bundle, whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from oodguard.bundle.files import CUDA_HALF, FEATURES, MANIFEST, MODEL, PROBES, WEIGHTS
from oodguard.bundle.manifest import Manifest
from oodguard.bundle.reading import Bundle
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


def write_bundle(
    path: Path, manifest: Manifest, files: Mapping[str, bytes], *, overwrite: bool
) -> Bundle:
    """Write a whole bundle or nothing: it is built beside `path`, then renamed into place."""
    check_destination(path, overwrite=overwrite)
    target = path.resolve()
    staging = target.with_name(f".{target.name}.{secrets.token_hex(4)}.new")
    retired = staging.with_suffix(".old")
    contents = {**files, MANIFEST: (manifest.model_dump_json(indent=2) + "\n").encode()}
    try:
        if target.exists():  # keep what the user put there, such as a model card
            own = {*contents, WEIGHTS, FEATURES, PROBES, CUDA_HALF}
            shutil.copytree(
                target, staging, True, lambda folder, _: own if Path(folder) == target else ()
            )
        staging.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            with (staging / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        written = Bundle.open(staging)
        if target.exists():
            target.rename(retired)
        staging.rename(target)
    except OSError as error:
        raise BundleError(f"{path} cannot be written: {error}.") from error
    finally:
        if retired.exists() and not target.exists():
            retired.rename(target)
        for leftover in (staging, retired):
            shutil.rmtree(leftover, ignore_errors=True)
    return replace(written, path=target)
