"""A request for a new γ, checked and carried out. It blocks, so run it off the event loop."""

from collections.abc import Sequence

import numpy as np

from oodguard.calibration import Calibration, threshold_rank
from oodguard.errors import CalibrationError, ImageError, InvalidValueError, listing
from oodguard.guard import Guard
from oodguard.images import pixel_digest
from oodguard.server.protocol.schemas import RateRequest, RecalibrateRequest
from oodguard.server.protocol.uploads import NamedFile
from oodguard.server.serving.deployment import Served
from oodguard.server.serving.thresholds import Change
from oodguard.server.state.revisions import Revision

MAX_CALIBRATION_UPLOADS = 10_000

# An in-distribution image's score, and the index of the class predicted for it.
Judged = tuple[float, int]


def recalibrate(served: Served, asked: RecalibrateRequest, files: Sequence[NamedFile]) -> Change:
    threshold, names_a_rate = asked.threshold, (asked.reject_rate, asked.confidence) != (None, None)
    if threshold is not None:
        if files or names_a_rate:
            raise InvalidValueError("`threshold` goes alone: with no rate, confidence or images.")
        return served.threshold.change(
            lambda old: (
                Calibration.at_threshold(old.calibration.scores, threshold),
                old.class_counts,
            ),
            "by hand",
            asked,
        )
    if files:
        judged = score_uploads(served.guard, files, *_promise(asked, served.revision))
        return recalibrate_on(served, asked, judged, "images")
    if not names_a_rate:
        raise InvalidValueError("Give `reject_rate`, `threshold` or multipart `images`.")
    return served.threshold.change(
        lambda old: (
            Calibration.at_rate(old.calibration.scores, *_promise(asked, old)),
            old.class_counts,
        ),
        "reject rate",
        asked,
    )


def recalibrate_on(
    served: Served, asked: RateRequest, judged: Sequence[Judged], source: str
) -> Change:
    """Replace the calibration images with these."""
    scores = [score for score, _ in judged]
    predicted = np.array([index for _, index in judged], np.intp)
    counts = np.bincount(predicted, minlength=len(served.guard.manifest.classes)).tolist()
    return served.threshold.change(
        lambda old: (Calibration.at_rate(scores, *_promise(asked, old)), counts), source, asked
    )


def _promise(asked: RateRequest, old: Revision) -> tuple[float, float | None]:
    """Return the rate and confidence asked for. With no rate, the promise that stands holds."""
    if asked.reject_rate is not None:
        return asked.reject_rate, asked.confidence
    standing = old.calibration
    confidence = standing.confidence if asked.confidence is None else asked.confidence
    return standing.reject_rate, confidence


def score_uploads(
    guard: Guard, files: Sequence[NamedFile], rate: float, confidence: float | None
) -> list[Judged]:
    """Score the files, or refuse them all, naming each one that would bend the guarantee."""
    problems: list[str] = []
    try:
        threshold_rank(len(files), rate, confidence)
    except CalibrationError as error:
        problems.append(str(error))
    judged: list[Judged] = []
    first_with: dict[int, str] = {}
    futures = guard.batcher.stream(file.content for file in files)
    for file, future in zip(files, futures, strict=True):
        try:
            scored = future.result()
        except ImageError as error:
            problems.append(f"{file.name}: {error}")
            continue
        digest = pixel_digest(scored.pixels)
        if digest in guard.bundle.fitted:
            problems.append(f"{file.name}: The model was fitted on this photo.")
        elif digest in first_with:
            problems.append(f"{file.name}: It repeats {first_with[digest]}.")
        else:
            first_with[digest] = file.name
            judged.append((scored.score, scored.predicted))
    if problems:
        raise CalibrationError(f"Nothing was changed. {listing(problems, len(problems))}")
    return judged
