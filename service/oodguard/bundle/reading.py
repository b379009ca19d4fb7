"""Finding a bundle on disk, and verifying it."""

import hashlib
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from oodguard.bundle.files import (
    ANSWERS,
    FEATURES,
    FITTED,
    LESSONS,
    MANIFEST,
    MODEL,
    REQUIRED_IF_LISTED,
    SCORES,
    TAUGHT_SCORE,
    checksum,
)
from oodguard.bundle.manifest import FORMAT_VERSION, Manifest
from oodguard.calibration import Calibration
from oodguard.calibration.embeddings import HeldOutEmbeddings
from oodguard.calibration.error_bound import ErrorBound
from oodguard.calibration.packed import Packed, unpack
from oodguard.calibration.taught import Taught
from oodguard.errors import BundleError, describe_invalid

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the shipped bundles inside the package; a checkout has them at its root.
SHIPPED = _PACKAGE / "models" if (_PACKAGE / "models").is_dir() else _PACKAGE.parents[1] / "models"


@dataclass(frozen=True, eq=False)
class Bundle:
    """A verified bundle. `digest` identifies its content, wherever the folder is."""

    path: Path
    manifest: Manifest
    digest: str
    calibration: Calibration
    fitted: frozenset[int]

    @classmethod
    def open(cls, source: str | os.PathLike[str]) -> Self:
        """Open a folder, or a shipped bundle by its name."""
        path = _locate(source)
        manifest, digest = _read_manifest(path)
        for name in {MODEL, *manifest.checksums} - {SCORES, FITTED}:
            if name in (MODEL, *REQUIRED_IF_LISTED) or (path / name).exists():
                _verify(path, manifest, name)
        record = manifest.calibration
        scores, fitted = (_array(_read_verified(path, manifest, name)) for name in (SCORES, FITTED))
        calibration = Calibration.at_rate(
            scores, record.reject_rate, record.confidence, record.groups
        )
        if (calibration.threshold, len(scores)) != (record.threshold, record.n):
            raise BundleError(
                f"The threshold in {path / MANIFEST} does not follow from the calibration scores. "
                "A bundle is not for editing: change γ with `oodguard recalibrate`."
            )
        if ANSWERS in manifest.checksums:
            answers = _array(_read_verified(path, manifest, ANSWERS))
            calibration = calibration.with_errors(ErrorBound(answers, record.max_error))
        if LESSONS in manifest.checksums:
            lessons, score = (_read_verified(path, manifest, n) for n in (LESSONS, TAUGHT_SCORE))
            calibration = replace(calibration, taught=Taught.from_file(lessons, Packed.of(score)))
        return cls(path, manifest, digest, calibration, frozenset(fitted.tolist()))

    @cached_property
    def has_held_out_embeddings(self) -> bool:
        return self.has(FEATURES) and bool(
            HeldOutEmbeddings.from_arrays(unpack(self.read(FEATURES)))
        )

    def has(self, name: str) -> bool:
        """Files that serving can do without may have been deleted, to save space."""
        return name in self.manifest.checksums and (self.path / name).exists()

    def read(self, name: str) -> bytes:
        """Return one of the bundle's files, checked against its checksum."""
        return _read_verified(self.path, self.manifest, name)

    def array(self, name: str) -> NDArray[Any]:
        return _array(self.read(name))


def _locate(source: str | os.PathLike[str]) -> Path:
    path = Path(source)
    if (path / MANIFEST).is_file():
        return path
    shipped = sorted(manifest.parent.name for manifest in SHIPPED.glob(f"*/{MANIFEST}"))
    if os.fspath(source) in shipped:
        return SHIPPED / path
    problem = f"has no {MANIFEST}" if path.is_dir() else "is not a folder"
    raise BundleError(f"The bundle {path} {problem}. Shipped bundles: {', '.join(shipped)}.")


def _read_manifest(path: Path) -> tuple[Manifest, str]:
    file = path / MANIFEST
    try:
        document = json.loads(file.read_bytes())
        version = document["format_version"]
        if version not in range(1, FORMAT_VERSION + 1):
            raise BundleError(
                f"{path} has bundle format {version}, and this oodguard reads formats "
                f"up to {FORMAT_VERSION}: upgrade oodguard."
            )
        # Files added to a released bundle change no verdict, so they leave its digest, and the
        # state that is stored under it, as they were.
        supplements = document.pop("supplements", {})
        manifest = Manifest.model_validate(document)
        if supplements:
            checksums = {**supplements, **manifest.checksums}
            manifest = Manifest.model_validate({**document, "checksums": checksums})
    except ValidationError as error:
        raise BundleError(f"{file} is not valid: {describe_invalid(error.errors())}.") from error
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise BundleError(f"{file} is not a readable manifest: {error!r}.") from error
    # Hashing the parsed document keeps the digest, and so the live γ, across line-ending changes.
    return manifest, checksum(json.dumps(document, sort_keys=True).encode())


def _array(content: bytes) -> NDArray[Any]:
    array: NDArray[Any] = np.load(io.BytesIO(content), allow_pickle=False)
    return array


def _read_verified(path: Path, manifest: Manifest, name: str) -> bytes:
    with _opened(path / name) as file:
        content = file.read()
    _compare(checksum(content), path, manifest, name)
    return content


def _verify(path: Path, manifest: Manifest, name: str) -> None:
    """Check a file without holding it in memory."""
    with _opened(path / name) as file:
        _compare(hashlib.file_digest(file, "sha256").hexdigest(), path, manifest, name)


@contextmanager
def _opened(file: Path) -> Iterator[io.BufferedReader]:
    try:
        with file.open("rb") as stream:
            yield stream
    except OSError as error:
        raise BundleError(f"{file} cannot be read: {error.strerror}.") from error


def _compare(found: str, path: Path, manifest: Manifest, name: str) -> None:
    if found != manifest.checksums.get(name):
        raise BundleError(f"{path / name} does not match its checksum: it is damaged or edited.")
