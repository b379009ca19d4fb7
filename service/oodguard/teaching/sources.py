"""What teaching takes from a loaded guard: its stored embeddings, and those of new photos."""

from collections.abc import Mapping, Sequence

import numpy as np

from oodguard.bundle import Bundle
from oodguard.bundle.files import FEATURES
from oodguard.calibration import Calibration
from oodguard.calibration.embeddings import Bank, HeldOutEmbeddings
from oodguard.calibration.frames import synthetic_frames
from oodguard.calibration.outliers import OUTLIERS, ReferenceOutliers
from oodguard.calibration.packed import unpack
from oodguard.errors import CannotTeachError, ImageError, InvalidValueError, listing
from oodguard.guard import Guard
from oodguard.images import ImageSource, InputSpec, Pixels, pixel_digest
from oodguard.runtime.engine import Engine
from oodguard.teaching.teacher import Example, Teacher, example_id


def teacher_for(guard: Guard, calibration: Calibration) -> Teacher:
    require_teachable(guard, calibration)
    features, spec = guard.bundle.read(FEATURES), guard.manifest.input
    return teacher_from(features, guard.engine, spec, guard.outliers, calibration)


def teacher_from(
    features: bytes,
    engine: Engine,
    spec: InputSpec,
    outliers: ReferenceOutliers,
    calibration: Calibration,
) -> Teacher:
    """From the parts of a bundle, which need not have been written yet."""
    stored, others = unpack(features), calibration.embeddings
    held_out = HeldOutEmbeddings.from_arrays(unpack(others.read()) if others else stored)
    if held_out is None or len(held_out.answer_rows) < len(calibration.errors.answers):
        raise CannotTeachError(
            "The embeddings of the labelled calibration photos are missing: recalibrate from "
            "labelled photos first (`oodguard recalibrate DIR`)."
        )
    frames = synthetic_frames(spec).items()
    embeddings = {kind: engine.outputs(pixels)["embedding"] for kind, pixels in frames}
    if OUTLIERS in outliers.scores:
        embeddings[OUTLIERS] = stored["reference"]
    bank = Bank.from_arrays(stored, held_out.points.shape[1])
    return Teacher(calibration, bank, held_out, outliers, embeddings)


def require_teachable(guard: Guard, calibration: Calibration) -> None:
    if problem := why_not_teachable(guard, calibration):
        raise CannotTeachError(problem)


def why_not_teachable(guard: Guard, calibration: Calibration) -> str | None:
    bundle, name = guard.bundle, guard.manifest.name
    if "embedding" not in guard.engine.output_names or not bundle.has(FEATURES):
        return (
            f"The model {name} cannot be taught: it has no {FEATURES}, with its training photos' "
            "embeddings, which `add-class` needs too. `fit` writes that file, unless it is given "
            "--serving-only or a detector that takes a gradient step."
        )
    if calibration.embeddings or (_is_own(bundle, calibration) and bundle.has_held_out_embeddings):
        return None
    return (
        f"The model {name} cannot be taught yet: its γ was set by an earlier release, which kept "
        "no embeddings of the calibration photos. Fit it again, or recalibrate its server from "
        "photos (`oodguard recalibrate DIR`)."
    )


def held_out_embeddings(bundle: Bundle, calibration: Calibration) -> HeldOutEmbeddings | None:
    if calibration.embeddings:
        return HeldOutEmbeddings.from_arrays(unpack(calibration.embeddings.read()))
    if _is_own(bundle, calibration) and bundle.has(FEATURES):
        return HeldOutEmbeddings.from_arrays(unpack(bundle.read(FEATURES)))
    return None


def read_examples(
    guard: Guard, photos: Sequence[tuple[str, ImageSource]]
) -> tuple[list[Example], Mapping[str, Pixels]]:
    """Run the graph on named photos. Also return their pixels, by id."""
    examples, pixels, problems = [], {}, []
    futures = guard.batcher.stream(content for _, content in photos)
    for (name, _), future in zip(photos, futures, strict=True):
        try:
            scored = future.result()
        except ImageError as error:
            problems.append(f"{name}: {error}")
            continue
        digest, label = pixel_digest(scored.pixels), guard.manifest.classes[scored.predicted]
        id_, is_fitted = example_id(digest), digest in guard.bundle.fitted
        examples.append(Example(id_, name, scored.embedding, scored.score, label, is_fitted))
        pixels[id_] = scored.pixels
    if problems:
        raise InvalidValueError(f"Nothing was taught. {listing(problems)}")
    return examples, pixels


def _is_own(bundle: Bundle, calibration: Calibration) -> bool:
    return np.array_equal(calibration.untaught_scores, bundle.calibration.untaught_scores)
