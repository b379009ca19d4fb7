"""Guard and Verdict: the Python API, which the CLI and the server call too."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from oodguard.bundle import Bundle
from oodguard.bundle.files import OUTLIER_SCORES
from oodguard.calibration import Calibration
from oodguard.calibration.outliers import ReferenceOutliers
from oodguard.errors import (
    BundleError,
    ImageError,
    InvalidValueError,
    OodguardError,
    ScoreError,
    UsageError,
)
from oodguard.images import ImageSource
from oodguard.options import DEFAULT_BUNDLE, DEFAULT_TOP_K, Device
from oodguard.runtime.batcher import Batcher, Observer, Scored
from oodguard.runtime.engine import Floats
from oodguard.runtime.variants import start_engine

BUNDLE_REVISION = 1


class Prediction(BaseModel):
    model_config = ConfigDict(frozen=True)

    label: str
    probability: float


class Verdict(BaseModel):
    """What the guard makes of one image. A rejected image still has its predictions."""

    model_config = ConfigDict(frozen=True)

    label: str
    confidence: float = Field(description="The probability of `label` among the known classes.")
    predictions: list[Prediction] = Field(description="The likeliest classes, best first.")
    ood_score: float = Field(description="Larger is more out-of-distribution.")
    threshold: float
    rejected: bool = Field(description="ood_score >= threshold")
    uncertain: bool = Field(
        description="The confidence is too low for `max_error`. Always false if none was asked for."
    )
    p_value: float = Field(description="The share of in-distribution images that score higher.")
    model: str
    revision: int
    taught_example: str | None = Field(
        None, description="The id of the nearest taught example, if a lesson rejected the image."
    )


class Decision(NamedTuple):
    """The part of a verdict that depends on γ and its lessons."""

    ood_score: float
    threshold: float
    rejected: bool
    p_value: float
    min_confidence: float
    revision: int
    taught_example: str | None


def decide(scored: Scored, calibration: Calibration, revision: int) -> Decision:
    score, threshold, example = scored.score, calibration.threshold, None
    if calibration.taught:
        score, example = calibration.taught.judge(scored.embedding, score, threshold)
    p_value, least = calibration.p_value(score), calibration.errors.min_confidence
    return Decision(score, threshold, score >= threshold, p_value, least, revision, example)


def verdict_of(
    decision: Decision, logits: Floats, model: str, classes: Sequence[str], top_k: int
) -> Verdict:
    weights = np.exp(logits - logits[logits.argmax()], dtype=np.float64)
    likeliest = (-weights).argsort(kind="stable")[:top_k]
    probabilities = (weights[likeliest] / weights.sum()).tolist()
    predictions = [
        {"label": classes[index], "probability": probability}
        for index, probability in zip(likeliest.tolist(), probabilities, strict=True)
    ]
    return Verdict(
        label=predictions[0]["label"],
        confidence=probabilities[0],
        predictions=predictions,
        ood_score=decision.ood_score,
        threshold=decision.threshold,
        rejected=decision.rejected,
        uncertain=probabilities[0] < decision.min_confidence,
        p_value=decision.p_value,
        model=model,
        revision=decision.revision,
        taught_example=decision.taught_example,
    )


class Guard:
    """A loaded bundle, which is safe to share between threads. `variant` is the graph in use."""

    def __init__(
        self, bundle: Bundle, device: Device = "auto", observer: Observer | None = None
    ) -> None:
        self.bundle = bundle
        self.manifest = bundle.manifest
        self.calibration = bundle.calibration
        self.engine, self.variant = start_engine(bundle, device)
        spec = self.manifest.input
        blank = np.zeros((1, spec.height, spec.width, 3), np.uint8)
        class_count = self.engine.run(blank)[0].shape[1]
        if class_count != len(self.manifest.classes):
            raise BundleError(
                f"The manifest of {bundle.path} lists {len(self.manifest.classes)} classes, "
                f"and its graph gives {class_count}."
            )
        counts = self.manifest.calibration.class_counts
        if counts and (len(counts) != class_count or min(counts) < 0 or not any(counts)):
            raise BundleError(f"The class counts in the manifest of {bundle.path} are not valid.")
        self.batcher = Batcher(self.engine, self.manifest.input, observer)

    @classmethod
    def load(cls, bundle: str | os.PathLike[str] = DEFAULT_BUNDLE, device: Device = "auto") -> Self:
        """Load a bundle's folder, or a shipped bundle by name, and warm it up."""
        return cls(Bundle.open(bundle), device)

    @cached_property
    def outliers(self) -> ReferenceOutliers:
        """What a threshold is checked against. For a bundle that has none, frames are scored."""
        if self.bundle.has(OUTLIER_SCORES):
            return ReferenceOutliers.from_array(self.bundle.array(OUTLIER_SCORES))
        return ReferenceOutliers.of_frames(lambda x: self.engine.run(x)[1], self.manifest.input)

    def predict(self, image: ImageSource, top_k: int = DEFAULT_TOP_K) -> Verdict:
        """Judge a path, bytes, a PIL image or an RGB array. A bad image raises ImageError."""
        return self.verdict(self.batcher.submit(image).result(), top_k=top_k)

    def predict_many(
        self, images: Iterable[ImageSource], top_k: int = DEFAULT_TOP_K
    ) -> Iterator[Verdict | OodguardError]:
        """Judge images in order, on all cores. A bad image yields its error in its place."""
        if isinstance(images, str | bytes | os.PathLike):
            raise UsageError("predict_many takes a list of images; use predict for one.")
        for future in self.batcher.stream(images):
            try:
                yield self.verdict(future.result(), top_k=top_k)
            except (ImageError, ScoreError) as error:
                yield error

    def verdict(
        self,
        scored: Scored,
        calibration: Calibration | None = None,
        revision: int = BUNDLE_REVISION,
        top_k: int = DEFAULT_TOP_K,
    ) -> Verdict:
        """Compare a score with γ: the bundle's own, unless a later revision is given."""
        if top_k < 1:
            raise InvalidValueError(f"top_k must be at least 1, not {top_k}.")
        decision = decide(scored, calibration or self.calibration, revision)
        return verdict_of(decision, scored.logits, self.manifest.name, self.manifest.classes, top_k)
