"""Bounding the share of wrong labels among the answers that are acted on.

This is Learn then Test (Angelopoulos et al., 2021) for selective classification. Each of a few
cuts on the confidence is a hypothesis, "the error rate above this cut exceeds `max_error`", with
an exact binomial test. Bonferroni's correction covers the choice of the lowest cut that passes.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from oodguard.errors import CalibrationError

ANSWER = np.dtype([("score", "<f8"), ("confidence", "<f8"), ("wrong", "?")])
LEAST_CONFIDENCE_IN_BOUND = 0.9
MOST_CUTS = 8
ALL_UNCERTAIN = math.nextafter(1, 2)


@dataclass(frozen=True, eq=False)
class ErrorBound:
    """`answers` are the guard's on independent labelled photos. With no `max_error`, they wait."""

    answers: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, ANSWER))
    max_error: float | None = None
    min_confidence: float = 0.0

    def at(self, threshold: float, confidence: float | None, *, strict: bool) -> Self:
        """Find `min_confidence` for γ. If none will do, raise, or else make all uncertain."""
        if self.max_error is None:
            return replace(self, min_confidence=0.0)
        accepted = self.answers[self.answers["score"] < threshold]
        try:
            least = least_confidence(accepted, self.max_error, confidence)
        except CalibrationError:
            if strict:
                raise
            least = ALL_UNCERTAIN
        return replace(self, min_confidence=least)

    def uncertain_share(self, threshold: float) -> float | None:
        """Of the labelled photos that γ accepts."""
        accepted = self.answers[self.answers["score"] < threshold]
        if self.max_error is None or not len(accepted):
            return None
        return float(np.mean(accepted["confidence"] < self.min_confidence))


def answers_needed(max_error: float, confidence: float | None = None, cuts: int = 1) -> int:
    """The fewest answers, all of them right, that can show the bound."""
    if not 0 < max_error < 1:
        raise CalibrationError(f"max_error must lie between 0 and 1 (0.02 is 2%), not {max_error}.")
    return math.ceil(math.log(_doubt(confidence) / cuts) / math.log1p(-max_error))


def require_answers(count: int, max_error: float, level: float | None) -> None:
    if count < (needed := answers_needed(max_error, level)):
        raise CalibrationError(
            f"A max_error of {max_error:g} needs at least {needed} accepted calibration photos "
            f"with a label, and there are {count}. Give more of them, or a larger max_error."
        )


def least_confidence(accepted: NDArray[np.void], max_error: float, level: float | None) -> float:
    require_answers(len(accepted), max_error, level)
    if (cut := _lowest_passing_cut(accepted, max_error, level)) is not None:
        return cut
    looser = (percent / 100 for percent in range(int(100 * max_error) + 1, 100))
    shown = next((e for e in looser if _lowest_passing_cut(accepted, e, level) is not None), None)
    raise CalibrationError(
        f"The {len(accepted)} accepted calibration photos, of which {accepted['wrong'].sum()} get "
        f"the wrong label, cannot show a max_error of {max_error:g}"
        f"{f', but can show {shown:g}' if shown else ''}. For less, correct any wrong folders, "
        "give more photos, or fit a more accurate model."
    )


def _lowest_passing_cut(
    accepted: NDArray[np.void], max_error: float, level: float | None
) -> float | None:
    from oodguard.scipy_functions import bdtr

    # The cuts lie at ranks that follow from the count alone, so choosing them spends no evidence.
    count = len(accepted)
    cuts = min(MOST_CUTS, 2 + count // (3 * answers_needed(max_error, level)))
    if answers_needed(max_error, level, cuts) > count:
        cuts = 1
    confidences = np.sort(accepted["confidence"])[::-1]
    for rank in np.linspace(count, answers_needed(max_error, level, cuts), cuts).astype(int):
        lower = confidences[confidences < confidences[rank - 1]]
        cut = math.nextafter(lower[0], math.inf) if len(lower) else 0.0
        wrong = accepted["wrong"][accepted["confidence"] >= cut]
        if bdtr(wrong.sum(), len(wrong), max_error) <= _doubt(level) / cuts:
            return cut
    return None


def answers_of(
    logits: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any]
) -> NDArray[np.void]:
    answers = np.zeros(len(scores), ANSWER)
    weights = np.exp(logits - logits.max(1, keepdims=True), dtype=np.float64)
    answers["score"], answers["confidence"] = scores, 1 / weights.sum(1)
    answers["wrong"] = logits.argmax(1) != labels
    return answers


def _doubt(confidence: float | None) -> float:
    return 1 - max(confidence or 0, LEAST_CONFIDENCE_IN_BOUND)
