"""Setting photos aside for calibration or tuning. No group is ever on both sides."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from oodguard.calibration import images_needed
from oodguard.calibration.error_bound import answers_needed, require_answers
from oodguard.calibration.held_out import UNLABELLED
from oodguard.calibration.neighbours import Indices
from oodguard.errors import UsageError
from oodguard_training.data.dataset import Dataset
from oodguard_training.data.photos import Finding, Photo, groups_of, labels_of
from oodguard_training.options import BundleConfig

CALIBRATION_SHARE, LARGEST_CALIBRATION_SHARE = 0.2, 0.4
MOST_CALIBRATION_PHOTOS = 3000
FEWEST_TRAINING_PHOTOS, FEWEST_TUNING_PHOTOS = 10, 10
ANSWERS_TO_SPARE = 10  # Times the fewest that could show `max_error`, so that some may be wrong.
FEWEST_GROUPS = 2
CALIBRATION_FOLDS = 5  # Where the groups are too few to set some aside.
# So few val photos move the rate by about a point, which is no reason to refuse a small split.
SHARED_BY_CHANCE = 0.2
NEVER_LEFT_OUT = -1


def split(dataset: Dataset, config: BundleConfig, *, may_cross_validate: bool = False) -> Dataset:
    """Settle which photos are fitted on, and which set γ.

    Calibration photos come from the val split, topped up from the training photos. Where that
    would give too few groups, all are cross-validated, if the job can do that.
    """
    fewest = images_needed(config.reject_rate, config.confidence)
    dataset = _without_shared_groups(dataset, fewest)
    train, val = [p for p in dataset.train if p.entry.split != "adopted"], dataset.calibration
    fewest_train = max(FEWEST_TRAINING_PHOTOS, 2 * len(dataset.classes))
    _require_enough(replace(dataset, train=train), config, fewest, fewest_train)

    own = train + val
    groups = _count_groups(own)
    is_short = max(CALIBRATION_SHARE * groups, _count_groups(val)) < fewest
    if may_cross_validate and not dataset.is_presplit and is_short and groups <= len(own) / 2:
        train = hold_out(own, 0, config.seed)[0]
        folds = group_folds(labels_of(train), groups_of(train), 2)
        val = [photo for photo, fold in zip(train, folds, strict=True) if fold != NEVER_LEFT_OUT]
        dataset = replace(dataset, is_cross_validated=True)
    else:
        wanted = max(min(math.ceil(CALIBRATION_SHARE * len(own)), MOST_CALIBRATION_PHOTOS), fewest)
        most = max(wanted, int(LARGEST_CALIBRATION_SHARE * len(own)))
        if config.max_error is not None:
            answers = ANSWERS_TO_SPARE * answers_needed(config.max_error, config.confidence)
            wanted = min(max(wanted, answers), most)
        spare = 0 if dataset.is_presplit else min(len(train) - fewest_train, most - len(val))
        more_groups = fewest - _count_groups(val)
        train, topping = hold_out(
            train,
            min(wanted - len(val), spare),
            config.seed,
            groups=more_groups,
            most=spare,
            set_aside=dataset.junk,
        )
        kept = max(wanted, MOST_CALIBRATION_PHOTOS)
        val = hold_out(val, kept, config.seed, groups=fewest, keep_classes=False)[1] + topping
    if _count_groups(val) < min(FEWEST_GROUPS, fewest) or len(val) < fewest:
        raise UsageError(
            f"Too few groups: the photos in {dataset.root} form {groups} that belong together, as "
            f"a burst or a subfolder does, and γ must come from other groups than the training "
            f"photos. Give each class at least 3, and best {math.ceil(fewest / CALIBRATION_SHARE)} "
            "in all; or pass --no-groups if the photos are independent."
        )
    if config.max_error is not None:
        labelled = _count_groups([photo for photo in val if photo.label != UNLABELLED])
        require_answers(labelled, config.max_error, config.confidence)
    calibrating = {photo.group for photo in val}
    train += [p for p in dataset.train if p.entry.split == "adopted" and p.group not in calibrating]
    # Wrong labels still calibrate: dropping the answers that look wrong would flatter the figures.
    mislabelled = {finding.path for finding in dataset.found("wrong label")}
    return replace(dataset, train=[p for p in train if p.path not in mislabelled], calibration=val)


def set_tuning_aside(
    dataset: Dataset, config: BundleConfig, *, train_is_seen: bool
) -> tuple[Dataset, list[Photo]]:
    """Take photos that the network has not seen, and that will not set γ."""
    if train_is_seen:
        source, count = dataset.calibration, len(dataset.calibration) // 2
        spare = len(source) - images_needed(config.reject_rate, config.confidence)
    else:
        source, count = dataset.train, math.ceil(CALIBRATION_SHARE * len(dataset.train))
        spare = len(source) - 2 * len(dataset.classes)
    count = min(max(count, FEWEST_TUNING_PHOTOS), MOST_CALIBRATION_PHOTOS, spare)
    rest, tuning = hold_out(source, count, config.seed, most=spare, keep_classes=not train_is_seen)
    if len(tuning) < FEWEST_TUNING_PHOTOS:
        raise UsageError(
            f"Too few images: this detector or --per-class is tuned on photos of its own, which "
            f"takes at least {FEWEST_TUNING_PHOTOS - len(tuning)} more "
            f"{'calibration' if train_is_seen else 'training'} photos."
        )
    if train_is_seen:
        return replace(dataset, calibration=rest), tuning
    return replace(dataset, train=rest), tuning


def hold_out(
    photos: Sequence[Photo],
    count: int,
    seed: int,
    *,
    groups: int = 0,
    most: float = math.inf,
    keep_classes: bool = True,
    set_aside: Sequence[Photo] = (),
) -> tuple[list[Photo], list[Photo]]:
    """Split off random whole groups, from each class in proportion; return (rest, held out).

    They hold `count` photos and are `groups` in number, if `most` photos allow that. With
    `keep_classes`, every class keeps a photo. Photos that were `set_aside` only keep their places
    in the shuffle, so that the audit changes the split of the others as little as it can.
    """
    generator = np.random.default_rng(seed)
    # Ordering by content makes the split independent of file names.
    by_content = sorted([*photos, *set_aside], key=lambda photo: photo.digest)
    shuffled = [by_content[index] for index in generator.permutation(len(by_content))]
    sizes = Counter(photo.label for photo in shuffled)
    offsets = {label: generator.random() for label in sorted(sizes)}
    seen: Counter[int] = Counter()
    turns = {}
    for photo in shuffled:
        seen[photo.label] += 1
        turns[photo] = (seen[photo.label] - offsets[photo.label]) / sizes[photo.label]
    present = set(photos)
    ordered = [photo for photo in shuffled if photo in present]
    members: dict[int, list[Photo]] = {}
    for photo in by_content:
        if photo in present:
            members.setdefault(photo.group, []).append(photo)

    held: set[int] = set()
    left, taken = Counter(photo.label for photo in ordered), 0
    # A group takes one fixed photo's turn: its earliest would favour large groups.
    for group in sorted(members.values(), key=lambda group: turns[group[0]]):
        if taken >= count and len(held) >= groups:
            break
        labels = Counter(photo.label for photo in group)
        empties = keep_classes and any(left[label] == own for label, own in labels.items())
        if not empties and taken + len(group) <= most:
            left.subtract(labels)
            held.add(group[0].group)
            taken += len(group)
    return [p for p in ordered if p.group not in held], [p for p in ordered if p.group in held]


def group_folds(labels: Indices, groups: Indices, count: int) -> Indices:
    """Each row's fold, with each class's groups spread evenly.

    A group is NEVER_LEFT_OUT if its fold would take the whole of a class with it.
    """
    _, first, groups = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(0).random(len(first)), labels[first]))
    folds = (np.argsort(order) % count)[groups]
    cells = np.zeros((labels.max() + 1, count), bool)
    cells[labels, folds] = True
    alone = np.isin(groups, groups[cells.sum(1)[labels] == 1])
    return np.where(alone, NEVER_LEFT_OUT, folds)


def _count_groups(photos: Sequence[Photo]) -> int:
    return len({photo.group for photo in photos})


def _without_shared_groups(dataset: Dataset, fewest: int) -> Dataset:
    """A val photo with relatives in train would score too low, and so would γ."""
    trained = {photo.group for photo in dataset.train if photo.entry.split != "adopted"}
    shared = [photo for photo in dataset.calibration if photo.group in trained]
    val = [photo for photo in dataset.calibration if photo.group not in trained]
    if (
        dataset.is_presplit
        and len(val) < fewest
        and len(shared) <= SHARED_BY_CHANCE * len(dataset.calibration)
    ):
        return dataset
    fate = "left out" if dataset.is_presplit else "pooled with the training photos"
    reason = f"It belongs with a training photo, so it was {fate}."
    return replace(
        dataset,
        train=dataset.train + ([] if dataset.is_presplit else shared),
        calibration=val,
        findings=dataset.findings + [Finding(p.entry, "shares a group", reason) for p in shared],
    )


def _require_enough(dataset: Dataset, config: BundleConfig, fewest: int, fewest_train: int) -> None:
    train, val = len(dataset.train), len(dataset.calibration)
    notes = ""
    if junk := dataset.found("junk"):
        notes += f" {len(junk)} more were set aside as junk, which --keep-all keeps."
    if dataset.is_presplit and (shared := dataset.found("shares a group")):
        notes += (
            f" {len(shared)} more, such as {shared[0].path}, belong with training photos, as a "
            "burst or a subfolder does; pass --no-groups if they are independent."
        )
    if dataset.is_presplit and val < fewest:
        raise UsageError(
            f"Too few images: {val} calibration photos are readable and not copies of training "
            f"photos, and a reject rate of {config.reject_rate:g} needs {fewest}.{notes}"
        )
    if missing := max(0, fewest_train + max(0, fewest - val) - train):
        raise UsageError(
            f"Too few images: {dataset.root} has {train + val} distinct readable ones outside any "
            f"test split, and at least {train + val + missing} are needed ({fewest_train} to fit "
            f"on, and {fewest} to calibrate a reject rate of {config.reject_rate:g}).{notes}"
        )
