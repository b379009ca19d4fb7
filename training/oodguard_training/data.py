"""A folder of photos as a data set: checked, freed of copies, and split for calibration."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oodguard.calibration import images_needed
from oodguard.errors import ImageError, UsageError, listing
from oodguard.folders import find_images
from oodguard.images import InputSpec, Pixels, decode, pixel_digest
from oodguard.options import DEFAULT_REJECT_RATE
from oodguard_training.copies import group_copies, sketch
from oodguard_training.layout import Entry, read_layout
from oodguard_training.loading import parallel_map
from oodguard_training.progress import say, track

__all__ = ["Dataset", "Photo", "Skipped", "find_images", "hold_out", "read_dataset"]

CALIBRATION_SHARE = 0.2
MOST_CALIBRATION_PHOTOS = 3000
FEWEST_TRAINING_PHOTOS = 10
SPLIT_ORDER = ("train", "val", "test")


@dataclass(frozen=True)
class Photo:
    path: Path
    label: int
    digest: int
    copies: tuple[int, ...] = ()


@dataclass(frozen=True)
class Skipped:
    path: Path
    reason: str


@dataclass(frozen=True)
class Dataset:
    classes: list[str]
    train: list[Photo]
    calibration: list[Photo]
    test: list[Photo]
    unusable: list[Skipped]
    copies: list[Skipped]

    @property
    def fitted(self) -> set[int]:
        """The digests of the training photos and their copies, which may never set γ."""
        return {digest for photo in self.train for digest in (photo.digest, *photo.copies)}


@dataclass(frozen=True, eq=False)
class _Surveyed:
    entry: Entry
    digest: int
    sketch: Pixels


def read_dataset(
    root: Path,
    spec: InputSpec,
    *,
    reject_rate: float = DEFAULT_REJECT_RATE,
    confidence: float | None = None,
    seed: int = 0,
) -> Dataset:
    """Read `root`, keep one of each photo, and set calibration photos aside."""
    fewest_calibration = images_needed(reject_rate, confidence)
    entries, strays = read_layout(root)
    entries.sort(key=lambda entry: SPLIT_ORDER.index(entry.split))
    readable, unusable = _survey(entries, spec)
    unusable += [Skipped(path, "It is not inside a class's folder.") for path in strays]
    for skipped in unusable:
        say(f"Skipped {skipped.path}: {skipped.reason}")
    groups = _groups(readable)
    copies = [
        Skipped(copy.entry.path, f"A copy of {kept.entry.path.relative_to(root)}.")
        for kept, *others in groups
        for copy in others
    ]

    classes = sorted({item.entry.class_name for item in readable if item.entry.split == "train"})
    unknown = sorted({item.entry.class_name for item in readable} - set(classes))
    if unknown:
        raise UsageError(f"These classes have no readable training photo: {listing(unknown)}.")
    label_of = {name: label for label, name in enumerate(classes)}
    splits: dict[str, list[Photo]] = {split: [] for split in SPLIT_ORDER}
    for kept, *others in groups:
        label, digests = label_of[kept.entry.class_name], tuple(copy.digest for copy in others)
        splits[kept.entry.split].append(Photo(kept.entry.path, label, kept.digest, digests))
    train, val = splits["train"], splits["val"]
    if emptied := sorted(set(range(len(classes))) - {photo.label for photo in train}):
        names = listing([classes[label] for label in emptied])
        raise UsageError(f"These classes hold only copies of other classes' photos: {names}.")

    fewest_train = max(FEWEST_TRAINING_PHOTOS, 2 * len(classes))
    missing = max(0, fewest_train + max(0, fewest_calibration - len(val)) - len(train))
    if missing:
        usable = len(train) + len(val)
        raise UsageError(
            f"Too few images: {root} has {usable} distinct readable ones outside any test split, "
            f"and at least {usable + missing} are needed ({fewest_train} to fit on, and "
            f"{fewest_calibration} to calibrate a reject rate of {reject_rate:g})."
        )
    share = math.ceil(CALIBRATION_SHARE * (len(train) + len(val)))
    wanted = max(min(share, MOST_CALIBRATION_PHOTOS), fewest_calibration)
    train, topping = hold_out(train, min(wanted - len(val), len(train) - fewest_train), seed)
    val = hold_out(val, max(wanted, MOST_CALIBRATION_PHOTOS), seed, spare_last=False)[1]
    return Dataset(classes, train, val + topping, splits["test"], unusable, copies)


def hold_out(
    photos: list[Photo], count: int, seed: int, *, spare_last: bool = True
) -> tuple[list[Photo], list[Photo]]:
    """Split off `count` random photos, from each class in proportion; return (rest, held out)."""
    generator = np.random.default_rng(seed)
    # Ordering by content makes the split independent of file names.
    ordered = sorted(photos, key=lambda photo: photo.digest)
    ordered = [ordered[index] for index in generator.permutation(len(ordered))]
    sizes = Counter(photo.label for photo in ordered)
    offsets = {label: generator.random() for label in sorted(sizes)}
    seen: Counter[int] = Counter()
    turn = {}
    for photo in ordered:
        seen[photo.label] += 1
        last = spare_last and seen[photo.label] == sizes[photo.label]
        turn[photo] = last + (seen[photo.label] - offsets[photo.label]) / sizes[photo.label]
    held = set(sorted(ordered, key=turn.__getitem__)[: max(count, 0)])
    return [p for p in ordered if p not in held], [p for p in ordered if p in held]


def _survey(entries: list[Entry], spec: InputSpec) -> tuple[list[_Surveyed], list[Skipped]]:
    def inspect(entry: Entry) -> _Surveyed | Skipped:
        try:
            pixels = decode(entry.path, spec)
        except ImageError as error:
            return Skipped(entry.path, str(error))
        return _Surveyed(entry, pixel_digest(pixels), sketch(pixels))

    results = list(track(parallel_map(inspect, entries), "Checking photos", len(entries)))
    return (
        [result for result in results if isinstance(result, _Surveyed)],
        [result for result in results if isinstance(result, Skipped)],
    )


def _groups(photos: list[_Surveyed]) -> list[list[_Surveyed]]:
    """Gather each photo with its copies, keeping the order of `photos`."""
    if not photos:
        return []
    digests = np.array([photo.digest for photo in photos], np.uint64)
    numbers = group_copies(digests, np.stack([photo.sketch for photo in photos]))
    groups: dict[int, list[_Surveyed]] = {}
    for number, photo in zip(numbers.tolist(), photos, strict=True):
        groups.setdefault(number, []).append(photo)
    return list(groups.values())
