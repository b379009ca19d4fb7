"""A folder of photos as a data set: checked, freed of copies, and split for calibration."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from oodguard.calibration import images_needed
from oodguard.errors import ImageError, UsageError, listing
from oodguard.folders import find_images
from oodguard.images import InputSpec, Pixels, decode, pixel_digest
from oodguard.options import DEFAULT_REJECT_RATE
from oodguard_training.copies import group_copies, sketch
from oodguard_training.layout import Entry, read_held_out, read_layout
from oodguard_training.loading import parallel_map, read_pixels
from oodguard_training.progress import say, track

__all__ = [
    "UNLABELLED",
    "Dataset",
    "Photo",
    "Skipped",
    "digests_of",
    "find_images",
    "hold_out",
    "read_dataset",
    "read_photos",
]

CALIBRATION_SHARE = 0.2
MOST_CALIBRATION_PHOTOS = 3000
FEWEST_TRAINING_PHOTOS = 10
KEPT_PIXEL_BYTES = 600_000_000
UNLABELLED = -1
SPLIT_ORDER = ("train", "val", "test")


@dataclass(frozen=True)
class Photo:
    path: Path
    label: int
    digest: int
    copies: tuple[int, ...] = ()
    pixels: Pixels | None = field(default=None, compare=False, repr=False)
    """Kept from when it was checked, if there was room."""

    def read(self, spec: InputSpec) -> Pixels:
        return read_pixels(self.path, spec) if self.pixels is None else self.pixels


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
        return digests_of(self.train)


def digests_of(photos: list[Photo]) -> set[int]:
    return {digest for photo in photos for digest in (photo.digest, *photo.copies)}


@dataclass(frozen=True, eq=False)
class _Surveyed:
    entry: Entry
    digest: int
    sketch: Pixels
    pixels: Pixels | None


def read_dataset(
    root: Path,
    spec: InputSpec,
    *,
    reject_rate: float = DEFAULT_REJECT_RATE,
    confidence: float | None = None,
    seed: int = 0,
    calibration: Path | None = None,
    train_is_seen: bool = False,
    adopted: Sequence[Entry] = (),
) -> Dataset:
    """Read `root`, keep one of each photo, and set calibration photos aside.

    They come from the `val` split, topped up from the training photos. A `calibration` folder
    takes the place of both. With `train_is_seen`, a network has been trained on the training
    photos already, so they never calibrate. Nor do `adopted` photos, which are from elsewhere.
    """
    fewest_calibration = images_needed(reject_rate, confidence)
    entries, strays = read_layout(root)
    if calibration is not None:
        entries = [entry for entry in entries if entry.split != "val"]
        entries += read_held_out(calibration, {entry.class_name for entry in entries})
    if train_is_seen and not any(entry.split == "val" for entry in entries):
        raise UsageError(
            f"γ must come from photos that the classifier was not trained on: give {root} a "
            "`val` split beside `train`, or pass --calibration DIR."
        )
    entries.sort(key=lambda entry: SPLIT_ORDER.index(entry.split))
    own_classes = {entry.class_name for entry in entries}
    if unknown := sorted({entry.class_name for entry in adopted} - own_classes):
        raise UsageError(f"Photos are adopted into classes that {root} lacks: {listing(unknown)}.")
    found = read_photos([*entries, *adopted], strays, spec)
    elsewhere = {entry.path for entry in adopted}
    train = [photo for photo in found.train if photo.path not in elsewhere]
    val = found.calibration

    may_top_up = calibration is None and not train_is_seen
    if not may_top_up and len(val) < fewest_calibration:
        raise UsageError(
            f"Too few images: {len(val)} calibration photos are readable and not copies of "
            f"training photos, and a reject rate of {reject_rate:g} needs {fewest_calibration}."
        )
    fewest_train = max(FEWEST_TRAINING_PHOTOS, 2 * len(found.classes))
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
    spare = len(train) - fewest_train if may_top_up else 0
    train, topping = hold_out(train, min(wanted - len(val), spare), seed)
    val = hold_out(val, max(wanted, MOST_CALIBRATION_PHOTOS), seed, spare_last=False)[1]
    train += [photo for photo in found.train if photo.path in elsewhere]
    return replace(found, train=train, calibration=val + topping)


def read_photos(entries: list[Entry], strays: list[Path], spec: InputSpec) -> Dataset:
    """Check and label the photos, in their folders' splits. Of copies, the first is kept."""
    readable, unusable = _survey(entries, spec)
    unusable += [Skipped(path, "It is not inside a class's folder.") for path in strays]
    for skipped in unusable:
        say(f"Skipped {skipped.path}: {skipped.reason}")
    groups = _groups(readable)
    copies = [
        Skipped(copy.entry.path, f"A copy of {Path(*kept.entry.path.parts[-3:])}.")
        for kept, *others in groups
        for copy in others
    ]
    named = [item.entry for item in readable if item.entry.class_name]
    classes = sorted({entry.class_name for entry in named if entry.split == "train"})
    if unknown := sorted({entry.class_name for entry in named} - set(classes)):
        raise UsageError(f"These classes have no readable training photo: {listing(unknown)}.")
    label_of = {"": UNLABELLED} | {name: label for label, name in enumerate(classes)}
    splits: dict[str, list[Photo]] = {split: [] for split in SPLIT_ORDER}
    for kept, *others in groups:
        label, digests = label_of[kept.entry.class_name], tuple(copy.digest for copy in others)
        photo = Photo(kept.entry.path, label, kept.digest, digests, kept.pixels)
        splits[kept.entry.split].append(photo)
    if emptied := sorted(set(range(len(classes))) - {photo.label for photo in splits["train"]}):
        names = listing([classes[label] for label in emptied])
        raise UsageError(f"These classes hold only copies of other classes' photos: {names}.")
    return Dataset(classes, splits["train"], splits["val"], splits["test"], unusable, copies)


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
    room = KEPT_PIXEL_BYTES // (3 * spec.height * spec.width)

    def inspect(number: int) -> _Surveyed | Skipped:
        entry = entries[number]
        try:
            pixels = decode(entry.path, spec)
        except ImageError as error:
            return Skipped(entry.path, str(error))
        return _Surveyed(
            entry, pixel_digest(pixels), sketch(pixels), pixels if number < room else None
        )

    checks = parallel_map(inspect, range(len(entries)))
    results = list(track(checks, "Checking photos", len(entries)))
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
