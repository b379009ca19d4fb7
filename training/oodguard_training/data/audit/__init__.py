"""The audit of a data set: which photos belong together, are junk, or have the wrong label."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from oodguard.calibration.groups import components, find_groups, subfolder_names
from oodguard.calibration.held_out import UNLABELLED
from oodguard.calibration.neighbours import Indices, Points
from oodguard_training.data.audit.junk import find_blank, find_foreign
from oodguard_training.data.audit.labels import find_disagreements
from oodguard_training.data.dataset import Dataset, Disagreement
from oodguard_training.data.photos import Finding, Photo, groups_of, labels_of
from oodguard_training.options import JobConfig

Embed = Callable[[Sequence[Photo]], Points]
"""Gives a unit feature vector for each photo."""

MOST_PHOTOS_A_SECOND = 30  # More than this with one time come from a clock that stood still.
BLANK, FOREIGN = "It is blank.", "It is far from every class."


@dataclass(frozen=True, eq=False)
class Audit:
    """What was found of each photo of `train + calibration`. The test split is left alone."""

    groups: Indices
    junk: dict[int, str]
    disagreements: list[tuple[int, int, bool]]

    def apply(self, dataset: Dataset, config: JobConfig) -> Dataset:
        photos = [
            replace(photo, group=group)
            for photo, group in zip(
                dataset.train + dataset.calibration, self.groups.tolist(), strict=True
            )
        ]
        junk = {} if config.keep_all else self.junk
        disagreements = [
            Disagreement(photos[at], label, clear) for at, label, clear in self.disagreements
        ]
        findings = [Finding(photos[at].entry, "junk", reason) for at, reason in junk.items()]
        findings += [
            Finding(
                each.photo.entry, "wrong label", f"It looks like {dataset.classes[each.predicted]}."
            )
            for each in disagreements
            if each.is_clear and not config.keep_all
        ]
        boundary = len(dataset.train)
        return replace(
            dataset,
            train=[photos[at] for at in range(boundary) if at not in junk],
            calibration=[photos[at] for at in range(boundary, len(photos)) if at not in junk],
            findings=dataset.findings + findings,
            junk=[photos[at] for at in junk if at < boundary],
            disagreements=disagreements,
        )


def audit(dataset: Dataset, embed: Embed, config: JobConfig) -> Audit:
    photos = dataset.train + dataset.calibration
    points, labels = embed(photos), labels_of(photos)
    groups = related(photos, points) if config.groups else np.arange(len(photos))
    blank = find_blank(np.array([photo.contrast for photo in photos]), labels)
    foreign = find_foreign(points, labels, groups, blank)
    junk = {int(at): BLANK if blank[at] else FOREIGN for at in np.flatnonzero(blank | foreign)}
    # A class keeps its training photos if they would all go.
    sound = {photo.label for at, photo in enumerate(dataset.train) if at not in junk}
    junk = {at: why for at, why in junk.items() if labels[at] in sound or labels[at] == UNLABELLED}
    rows = np.flatnonzero(~(blank | foreign) & (labels != UNLABELLED))
    found = find_disagreements(points[rows], labels[rows], groups[rows])
    return Audit(groups, junk, [(int(rows[at]), label, clear) for at, label, clear in found])


def related(photos: Sequence[Photo], points: Points) -> Indices:
    """Number the groups of photos that belong together."""
    entries = [photo.entry for photo in photos]
    folders = subfolder_names([e.class_name for e in entries], [e.subfolder for e in entries])
    names: list[Hashable | None] = [e.group or f for e, f in zip(entries, folders, strict=True)]
    stamps = Counter(photo.taken_at for photo in photos)
    times = [p.taken_at if stamps[p.taken_at] <= MOST_PHOTOS_A_SECOND else np.nan for p in photos]
    found = find_groups(points, labels_of(photos), names, np.array(times))
    # Near copies under different labels share a group already.
    count = len(photos)
    return components((found, groups_of(photos) + count), 2 * count)[found]
