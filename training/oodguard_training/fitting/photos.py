"""Which of the user's photos `fit` uses for what."""

import math
import random
from dataclasses import replace
from pathlib import Path

from oodguard.calibration import images_needed
from oodguard.errors import ImageError, UsageError
from oodguard.folders import find_images
from oodguard.images import InputSpec, decode, pixel_digest
from oodguard_training.data import CALIBRATION_SHARE, UNLABELLED, Dataset, Photo, hold_out
from oodguard_training.fitting.options import FitOptions
from oodguard_training.loading import parallel_map
from oodguard_training.progress import say, track

FEWEST_TUNING_PHOTOS, MOST_TUNING_PHOTOS = 10, 3000
FEWEST_OUTLIERS, MOST_OUTLIERS = 10, 20_000


def in_order(dataset: Dataset, classes: list[str]) -> Dataset:
    """Renumber the labels to follow `classes`."""
    new_label = {old: classes.index(name) for old, name in enumerate(dataset.classes)}

    def relabelled(photos: list[Photo]) -> list[Photo]:
        return [replace(photo, label=new_label.get(photo.label, UNLABELLED)) for photo in photos]

    train, calibration, test = map(relabelled, (dataset.train, dataset.calibration, dataset.test))
    return replace(dataset, classes=classes, train=train, calibration=calibration, test=test)


def set_tuning_aside(
    dataset: Dataset, options: FitOptions, *, train_is_seen: bool
) -> tuple[Dataset, list[Photo]]:
    """Take photos that the network has not seen, and that will not set γ."""
    if train_is_seen:
        source, least_left = (
            dataset.calibration,
            images_needed(options.reject_rate, options.confidence),
        )
        count = len(source) // 2
    else:
        source, least_left = dataset.train, 2 * len(dataset.classes)
        count = math.ceil(CALIBRATION_SHARE * len(source))
    count = min(max(count, FEWEST_TUNING_PHOTOS), MOST_TUNING_PHOTOS, len(source) - least_left)
    if count < FEWEST_TUNING_PHOTOS:
        raise UsageError(
            f"Too few images: this detector or --per-class is tuned on photos of its own, which "
            f"takes at least {FEWEST_TUNING_PHOTOS - count} more "
            f"{'calibration' if train_is_seen else 'training'} photos."
        )
    rest, tuning = hold_out(source, count, options.seed, spare_last=not train_is_seen)
    if train_is_seen:
        return replace(dataset, calibration=rest), tuning
    return replace(dataset, train=rest), tuning


def read_outliers(folder: Path, spec: InputSpec, dataset: Dataset) -> list[Photo]:
    """List the readable outliers that are not among the data's own photos."""

    def usable(path: Path) -> Photo | None:
        try:
            digest = pixel_digest(decode(path, spec))
        except ImageError as error:
            say(f"Skipped {path}: {error}")
            return None
        return None if digest in own else Photo(path, UNLABELLED, digest)

    own = dataset.fitted | {photo.digest for photo in dataset.calibration + dataset.test}
    paths = find_images(folder)
    paths = random.Random(0).sample(paths, min(len(paths), MOST_OUTLIERS))
    checks = track(parallel_map(usable, paths), "Checking outliers", len(paths))
    outliers = list(filter(None, checks))
    if len(outliers) < FEWEST_OUTLIERS:
        raise UsageError(
            f"{folder} has {len(outliers)} readable images that are not in the data, and at "
            f"least {FEWEST_OUTLIERS} are needed."
        )
    return outliers
