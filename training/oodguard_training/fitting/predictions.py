"""Checking the preprocessing against the answers that the user's own code gave."""

import csv
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from oodguard.class_folders import class_name
from oodguard.errors import ImageError, UsageError, listing
from oodguard.images import InputSpec, Pixels, decode
from oodguard_training.fitting.source import Source
from oodguard_training.models.normalisation import Normalise
from oodguard_training.models.preprocessing import KERNELS, Preprocessing
from oodguard_training.progress import say
from oodguard_training.tensors import to_images

MOST_CHECKED, SEARCHED = 64, 16
TOLERANCE = 0.01
# Another decoder, or the first shrink of a large photo, is no setting that could be put right.
MOST_UNEXPLAINED = 0.03
MOST_LABELS_DIFFERENT = 0.03
FORM = "columns `path`, `label` and perhaps `confidence`; or `path` and one for each class"


@dataclass(frozen=True, eq=False)
class Predictions:
    paths: list[Path]
    labels: Tensor
    confidences: Tensor | None

    def gap(self, logits: Tensor) -> float:
        """The mean difference in the probability of the user's label, or else of labels."""
        if self.confidences is None:
            return float((logits.argmax(1) != self.labels).float().mean())
        # A network that ends in a sigmoid for each class reports those.
        readings = torch.stack([logits.softmax(1), logits.sigmoid()])
        ours = readings[:, torch.arange(len(logits)), self.labels]
        return float((ours - self.confidences).abs().mean(1).min())

    def sample(self, count: int) -> Predictions:
        """At most `count`, evenly spaced, since files are often sorted by class."""
        rows = slice(None, None, math.ceil(len(self.paths) / count))
        confidences = None if self.confidences is None else self.confidences[rows]
        return Predictions(self.paths[rows], self.labels[rows], confidences)

    @property
    def tolerance(self) -> float:
        return MOST_LABELS_DIFFERENT if self.confidences is None else TOLERANCE

    def describe(self, gap: float) -> str:
        if self.confidences is None:
            return f"{gap:.0%} of its labels differ from your {len(self.paths)} predictions"
        return f"Its confidence is {gap:.3f} from your {len(self.paths)} predictions on average"


def read_predictions(file: Path, data: Path, classes: list[str]) -> Predictions:
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            rows = list(csv.DictReader(text, restval="", skipinitialspace=True))
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"{file} cannot be read as a UTF-8 CSV file: {error}.") from error
    if not rows or "path" not in rows[0]:
        raise UsageError(f"{file} must have a row for each photo, and the {FORM}.")
    index = {name: at for at, name in enumerate(classes)}
    columns = [name for name in rows[0] if name and class_name(name) in index]
    try:
        if columns and "label" not in set(rows[0]) - set(columns):
            names = [max(columns, key=lambda name: float(row[name])) for row in rows]
            confidences = [float(row[name]) for row, name in zip(rows, names, strict=True)]
        else:
            names = [row["label"] for row in rows]
            confidences = [float(row["confidence"]) for row in rows if "confidence" in row]
    except (KeyError, ValueError) as error:
        raise UsageError(f"{file} must have the {FORM}: {error!r}.") from error
    if not all(0 <= value <= 1 for value in confidences):
        raise UsageError(f"The confidences in {file} must be probabilities, from 0 to 1.")
    if unknown := sorted({name for name in names if class_name(name) not in index}):
        raise UsageError(f"{file} names classes that the classifier lacks: {listing(unknown, 10)}.")
    return Predictions(
        [_find(row["path"], [file.parent, data, Path()]) for row in rows],
        torch.tensor([index[class_name(name)] for name in names]),
        torch.tensor(confidences) if confidences else None,
    )


@torch.no_grad()
def check_predictions(source: Source, theirs: Predictions) -> None:
    """Raise if the answers differ, and name any common preprocessing under which they agree."""

    read, used = cache(_read), source.preprocessing

    @cache
    def gap(sample: Predictions, candidate: Preprocessing) -> float:
        framing = candidate.spec()
        spec = source.spec.model_copy(
            update={k: getattr(framing, k) for k in framing.model_fields_set}
        )
        pixels = np.stack([read(path, spec) for path in sample.paths])
        normalise = Normalise(candidate.rule)
        parts = to_images(torch.from_numpy(pixels)).split(8)
        return sample.gap(torch.cat([source.classify(normalise(part)) for part in parts]))

    theirs = theirs.sample(MOST_CHECKED)
    found = theirs.describe(gap(theirs, used))
    say(found)
    if gap(theirs, used) <= theirs.tolerance:
        return
    best, few = used, theirs if theirs.confidences is None else theirs.sample(SEARCHED)
    for vary in (_normalisations, _framings, _interpolations, _normalisations):
        best = min(best, *vary(best), key=partial(gap, few))
    if gap(theirs, best) <= theirs.tolerance:
        advice = f"They agree with {best.as_options()}"
    elif gap(theirs, used) <= MOST_UNEXPLAINED:
        return
    else:
        advice = (
            "No common preprocessing agrees either: check --size, --mean, --std and --classes. "
            "Resizing with no antialiasing, as OpenCV's, is not reproduced; to accept that "
            "difference, leave out --predictions."
        )
    raise UsageError(f"{found}, so it is not fed or read as your own code does it. {advice}")


def _normalisations(start: Preprocessing) -> Iterator[Preprocessing]:
    return (replace(start, rule=rule) for rule in start.rule.alternatives())


def _framings(start: Preprocessing) -> Iterator[Preprocessing]:
    common = [(0, "center"), (1, "center"), (0.95, "center"), (0.875, "center"), (0.875, "squash")]
    return (replace(start, crop=crop, crop_mode=mode) for crop, mode in common)


def _interpolations(start: Preprocessing) -> Iterator[Preprocessing]:
    return (replace(start, interpolation=kernel) for kernel in KERNELS)


def _find(name: str, folders: list[Path]) -> Path:
    return next((f / name for f in folders if (f / name).is_file()), folders[0] / name)


def _read(path: Path, spec: InputSpec) -> Pixels:
    try:
        return decode(path, spec)
    except ImageError as error:
        raise UsageError(f"{path}, of --predictions: {error}") from error
