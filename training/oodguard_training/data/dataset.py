"""Photos as a data set: labelled, and freed of copies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from oodguard.calibration.held_out import UNLABELLED
from oodguard.errors import UsageError, listing
from oodguard.images import InputSpec
from oodguard.sources import shown_path
from oodguard_training.data.photos import (
    Finding,
    Kind,
    Photo,
    copy_numbers,
    digests_of,
    read_photos,
    short_name,
)
from oodguard_training.data.sources import Entry, read_held_out, read_layout, refuse_namesakes
from oodguard_training.options import Folder
from oodguard_training.progress import say

# Adopted photos are trained on, but are from elsewhere, and so never calibrate.
SPLIT_ORDER = ("train", "val", "test", "adopted")


@dataclass(frozen=True)
class Disagreement:
    """A photo that a classifier fitted without it puts in another class than its folder."""

    photo: Photo
    predicted: int
    is_clear: bool


@dataclass(frozen=True)
class Dataset:
    """As read, `calibration` holds the val split. `splits.split` settles both sides."""

    root: Path
    classes: list[str]
    train: list[Photo]
    calibration: list[Photo]
    test: list[Photo]
    findings: list[Finding]
    is_presplit: bool = False
    """Whether `calibration` may not be topped up from `train`."""
    junk: Sequence[Photo] = ()
    """What the audit took out of `train`."""
    disagreements: Sequence[Disagreement] = ()
    is_cross_validated: bool = False
    """Whether the calibration photos are the training photos, each scored while left out."""
    also_fitted: frozenset[int] = frozenset()

    @property
    def fitted(self) -> set[int]:
        """The digests of the training photos and their copies, which may never set γ."""
        return digests_of(self.train) | self.also_fitted

    def found(self, *kinds: Kind) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind in kinds]

    def in_order(self, classes: list[str]) -> Self:
        """Renumber the labels to follow `classes`."""
        train, calibration, test = (
            _labelled(photos, classes) for photos in (self.train, self.calibration, self.test)
        )
        return replace(self, classes=classes, train=train, calibration=calibration, test=test)


def read_dataset(
    root: Path,
    spec: InputSpec,
    *,
    calibration: Folder | None = None,
    train_is_seen: bool = False,
    adopted: Sequence[Entry] = (),
    case_sensitive: bool = False,
) -> Dataset:
    """Read `root`, and keep one of each photo. A `calibration` source replaces its val split.

    With `train_is_seen`, a network has been trained on the training photos already.
    """
    entries, strays = read_layout(root)
    if not case_sensitive:
        refuse_namesakes({entry.class_name for entry in entries})
    if calibration is not None:
        entries = [entry for entry in entries if entry.split != "val"]
        entries += read_held_out(Path(calibration), {entry.class_name for entry in entries})
    if train_is_seen and not any(entry.split == "val" for entry in entries):
        raise UsageError(
            f"γ must come from photos that the classifier was not trained on: give {root} a "
            "`val` split beside `train`, or pass --calibration DIR."
        )
    own_classes = {entry.class_name for entry in entries}
    if unknown := sorted({entry.class_name for entry in adopted} - own_classes):
        raise UsageError(f"Photos are adopted into classes that {root} lacks: {listing(unknown)}.")
    entries = sorted([*entries, *adopted], key=lambda entry: SPLIT_ORDER.index(entry.split))
    readable, findings = read_photos(entries, spec)
    for path in strays:
        findings.append(
            Finding(Entry(path, "", ""), "unusable", "It has no label or class's folder.")
        )
        say(f"Skipped {shown_path(path)}: {findings[-1].reason}")

    named = [photo.entry for photo in readable if photo.entry.class_name]
    classes = sorted({entry.class_name for entry in named if entry.split == "train"})
    if unknown := sorted({entry.class_name for entry in named} - set(classes)):
        raise UsageError(f"These classes have no readable training photo: {listing(unknown)}.")
    photos, copies = _without_copies(readable)
    photos = _labelled(photos, classes)
    train, val, test, elsewhere = (
        [photo for photo in photos if photo.entry.split == split] for split in SPLIT_ORDER
    )
    if emptied := sorted(set(classes) - {photo.entry.class_name for photo in train}):
        raise UsageError(
            f"These classes hold only copies of other classes' photos: {listing(emptied)}."
        )
    return Dataset(
        root,
        classes,
        train + elsewhere,
        val,
        test,
        findings + copies,
        is_presplit=train_is_seen or calibration is not None,
        also_fitted=frozenset(digests_of(train) if train_is_seen else ()),
    )


def _labelled(photos: list[Photo], classes: list[str]) -> list[Photo]:
    label_of = {name: label for label, name in enumerate(classes)}
    return [replace(p, label=label_of.get(p.entry.class_name, UNLABELLED)) for p in photos]


def _without_copies(photos: list[Photo]) -> tuple[list[Photo], list[Finding]]:
    """Keep the first of each photo's copies.

    Under another label, a near copy is a photo of its own, as a small defect may be all that
    sets the classes apart. It joins the first one's group.
    """
    families: dict[int, list[Photo]] = {}
    kept: dict[int, Photo] = {}
    findings = []
    for number, photo in zip(copy_numbers(photos), photos, strict=True):
        family, name = families.setdefault(number, []), photo.entry.class_name
        original = kept.get(photo.digest) or next(
            (kept[each.digest] for each in family if name in ("", each.entry.class_name)), None
        )
        if original is None:
            family.append(photo)
            kept[photo.digest] = replace(photo, group=family[0].group)
            continue
        kept[original.digest] = replace(original, copies=(*original.copies, photo.digest))
        other = original.entry.class_name
        if name in ("", other):
            findings.append(Finding(photo.entry, "copy", f"A copy of {short_name(original.path)}."))
        else:
            reason = f"The same photo as {short_name(original.path)}, which is labelled {other}."
            findings.append(Finding(photo.entry, "label conflict", reason))
    return list(kept.values()), findings
