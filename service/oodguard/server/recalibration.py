"""A request for a new γ, checked and carried out. It blocks, so run it off the event loop."""

from collections.abc import Sequence

from oodguard.calibration import Calibration, threshold_rank
from oodguard.errors import CalibrationError, ImageError, InvalidValueError, listing
from oodguard.guard import Guard
from oodguard.images import pixel_digest
from oodguard.server.schemas import RecalibrateRequest
from oodguard.server.thresholds import Change, LiveThreshold
from oodguard.server.uploads import NamedFile

MAX_CALIBRATION_UPLOADS = 10_000


def recalibrate(
    guard: Guard, live: LiveThreshold, asked: RecalibrateRequest, files: Sequence[NamedFile]
) -> Change:
    rate, confidence, threshold = asked.reject_rate, asked.confidence, asked.threshold
    if threshold is not None:
        if files or rate is not None or confidence is not None:
            raise InvalidValueError("`threshold` goes alone: with no rate, confidence or images.")
        return live.change(
            lambda old: Calibration.at_threshold(old.scores, threshold),
            "by hand",
            dry_run=asked.dry_run,
        )
    if not files and rate is None and confidence is None:
        raise InvalidValueError("Give `reject_rate`, `threshold` or multipart `images`.")
    if rate is None:  # keep the promise that stands
        standing = live.current.calibration
        rate = standing.reject_rate
        confidence = standing.confidence if confidence is None else confidence
    scores = None
    if files:
        scores = score_uploads(guard, files, rate, confidence)
    return live.change(
        lambda old: Calibration.at_rate(scores or old.scores, rate, confidence),
        "images" if files else "reject rate",
        dry_run=asked.dry_run,
    )


def score_uploads(
    guard: Guard, files: Sequence[NamedFile], rate: float, confidence: float | None
) -> list[float]:
    """Score the files, or refuse them all, naming each one that would bend the guarantee."""
    problems: list[str] = []
    try:
        threshold_rank(len(files), rate, confidence)
    except CalibrationError as error:
        problems.append(str(error))
    scores: list[float] = []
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
            scores.append(scored.score)
    if problems:
        raise CalibrationError(f"Nothing was changed. {listing(problems, len(problems))}")
    return scores
