"""A request for a new γ, checked and carried out. It blocks, so run it off the event loop."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from oodguard.calibration import Calibration, threshold_rank
from oodguard.calibration.groups import find_groups, subfolder_names
from oodguard.calibration.held_out import UNLABELLED, HeldOut
from oodguard.calibration.neighbours import unit
from oodguard.calibration.outliers import check_recalibration
from oodguard.class_folders import class_name
from oodguard.errors import CalibrationError, ImageError, InvalidValueError, listing
from oodguard.guard import Guard
from oodguard.images import ImageSource, pixel_digest
from oodguard.runtime.engine import Floats
from oodguard.server.protocol.schemas import RateRequest, RecalibrateRequest
from oodguard.server.protocol.uploads import NamedFile
from oodguard.server.serving.deployment import Served
from oodguard.server.serving.thresholds import Change
from oodguard.server.state.revisions import Revision
from oodguard.teaching.recalibration import check_lessons_hold, succeed
from oodguard.teaching.teacher import example_id

MAX_CALIBRATION_UPLOADS = 10_000
NO_BOUND = 1
# The sources of revisions that replace the calibration photos.
FROM_UPLOADS, FROM_SAMPLE = "images", "review sample"


@dataclass(frozen=True)
class CalibrationPhoto:
    name: str
    content: ImageSource
    label: str | None = None
    subfolder: str = ""

    @classmethod
    def of_upload(cls, file: NamedFile, classes: Sequence[str]) -> Self:
        """A file named `shirt/a.jpg` is labelled, if the model has that class."""
        folders = [class_name(folder) for folder in file.name.split("/")[:-1]]
        for depth, folder in enumerate(folders, 1):
            if folder in classes:
                return cls(file.name, file.content, folder, "/".join(folders[depth:]))
        return cls(file.name, file.content, None, "/".join(folders))


def recalibrate(served: Served, asked: RecalibrateRequest, files: Sequence[NamedFile]) -> Change:
    """A rate or threshold that the user gives is applied, whatever it lets in."""
    threshold, names_a_rate = asked.threshold, (asked.reject_rate, asked.confidence) != (None, None)
    if threshold is not None and (files or names_a_rate):
        raise InvalidValueError("`threshold` goes alone: with no rate, confidence or images.")
    if files:
        classes = served.guard.manifest.classes
        photos = [CalibrationPhoto.of_upload(file, classes) for file in files]
        return recalibrate_on(served, asked, photos, FROM_UPLOADS)
    if threshold is None and not names_a_rate and asked.max_error is None:
        raise InvalidValueError(
            "Give `reject_rate`, `threshold`, `max_error` or multipart `images`."
        )

    def derive(old: Revision) -> tuple[Calibration, list[int] | None]:
        new = standing = old.calibration
        if threshold is not None:
            new = standing.with_threshold(threshold)
        elif names_a_rate:
            new = standing.with_rate(*_promise(asked, old))
        errors = replace(new.errors, max_error=_max_error(asked, old))
        return new.with_errors(errors, strict=asked.max_error is not None), old.class_counts

    source = "by hand" if threshold is not None else "reject rate" if names_a_rate else "max error"
    return served.threshold.change(derive, source, asked)


def recalibrate_on(
    served: Served, asked: RateRequest, photos: Sequence[CalibrationPhoto], source: str
) -> Change:
    """Replace the calibration photos with these, unless γ would then let in far more."""
    guard, promise = served.guard, _promise(asked, served.revision)
    examples = {each for lesson in served.revision.calibration.lessons for each in lesson.examples}
    held = _held_out(guard, photos, *promise, examples, grouped=asked.groups)

    def derive(old: Revision) -> tuple[Calibration, list[int] | None]:
        new, counts = held.calibrate(*_promise(asked, old))
        if not asked.force:
            before = old.calibration.untaught()
            check_recalibration(before, new, guard.outliers, held.least_typical())
        embeddings = held.embeddings(new.reject_rate, new.confidence)
        new = succeed(guard.bundle, old.calibration, new, embeddings)
        if not asked.force:
            check_lessons_hold(new, held)
        return new.with_errors(replace(new.errors, max_error=_max_error(asked, old))), counts

    return served.threshold.change(derive, source, asked)


def _promise(asked: RateRequest, old: Revision) -> tuple[float, float | None]:
    """Return the rate and confidence asked for. With no rate, the promise that stands holds."""
    if asked.reject_rate is not None:
        return asked.reject_rate, asked.confidence
    standing = old.calibration
    confidence = standing.confidence if asked.confidence is None else asked.confidence
    return standing.reject_rate, confidence


def _max_error(asked: RateRequest, old: Revision) -> float | None:
    if asked.max_error is None:
        return old.calibration.errors.max_error
    return None if asked.max_error == NO_BOUND else asked.max_error


def _held_out(
    guard: Guard,
    photos: Sequence[CalibrationPhoto],
    rate: float,
    confidence: float | None,
    examples: Container[str],
    *,
    grouped: bool,
) -> HeldOut:
    """Score the photos, or refuse them all, naming each one that would bend the guarantee."""
    problems: list[str] = []
    try:
        threshold_rank(len(photos), rate, confidence)
    except CalibrationError as error:
        problems.append(str(error))
    rows: dict[int, tuple[CalibrationPhoto, Floats, float, Floats]] = {}
    futures = guard.batcher.stream(photo.content for photo in photos)
    for photo, future in zip(photos, futures, strict=True):
        try:
            scored = future.result()
        except ImageError as error:
            problems.append(f"{photo.name}: {error}")
            continue
        digest = pixel_digest(scored.pixels)
        if digest in guard.bundle.fitted:
            problems.append(f"{photo.name}: The model was fitted on this photo.")
        elif example_id(digest) in examples:
            problems.append(f"{photo.name}: It was taught as one to reject.")
        elif digest in rows:
            problems.append(f"{photo.name}: It repeats {rows[digest][0].name}.")
        else:
            rows[digest] = photo, scored.logits, scored.score, scored.embedding
    if problems:
        raise CalibrationError(f"Nothing was changed. {listing(problems, len(problems))}")

    # In the order of their digests, which has nothing to do with names or scores.
    ordered, *outputs = zip(*(rows[digest] for digest in sorted(rows)), strict=True)
    logits, scores, embeddings = map(np.array, outputs)
    label_of = {name: label for label, name in enumerate(guard.manifest.classes)}
    labels = np.array([label_of.get(photo.label, UNLABELLED) for photo in ordered], np.intp)
    groups = np.arange(len(ordered))
    points = unit(embeddings) if "embedding" in guard.engine.output_names else None
    if grouped:
        names = subfolder_names([p.label or "" for p in ordered], [p.subfolder for p in ordered])
        groups = find_groups(points, logits.argmax(1), names)
    return HeldOut([photo.name for photo in ordered], logits, scores, labels, groups, points)
