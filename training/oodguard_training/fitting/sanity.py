"""Does a user's classifier work on their data, as we have been told to feed and read it?"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom
from torch import Tensor

from oodguard.errors import UsageError, listing
from oodguard_training.models.normalisation import COMMON, Normalisation, Normalise
from oodguard_training.progress import say

CHECKED_PHOTOS = 160
BEYOND_DOUBT = 0.95
CLEAR_GAIN, BY_CHANCE = 0.03, 0.01


@torch.no_grad()
def check_classifier(
    classify: Callable[[Tensor], Tensor],
    rule: Normalisation,
    images: Tensor,
    labels: Tensor,
    classes: list[str],
    expected_accuracy: float | None,
) -> None:
    """Raise if accuracy suggests the wrong normalisation or class order, and say which."""

    def logits(candidate: Normalisation, count: int = len(images)) -> Tensor:
        return torch.cat([classify(Normalise(candidate)(part)) for part in images[:count].split(8)])

    def right(predicted: Tensor) -> Tensor:
        return predicted == labels

    if (outputs := logits(rule, 1).shape[1]) != len(classes):
        raise UsageError(
            f"The classifier has {outputs} outputs, and the data has {len(classes)} classes: "
            f"{listing(classes, 20)}. Each output needs a folder of photos."
        )
    predicted = logits(rule).argmax(1)
    accuracy = float(right(predicted).float().mean())
    found = f"The classifier gets {accuracy:.0%} of {len(labels)} training photos right"
    say(found)
    hits = int(right(predicted).sum())
    if expected_accuracy is not None and _lives_up_to(expected_accuracy, hits, len(labels)):
        return
    advice = "" if expected_accuracy else " If this is as it should be, pass --expected-accuracy."

    confusion = np.zeros((len(classes), len(classes)))
    np.add.at(confusion, (predicted.numpy(), labels.numpy()), 1)
    order = torch.from_numpy(linear_sum_assignment(confusion + np.eye(len(classes)) / 2, True)[1])
    reordered = right(order[predicted])
    # A free choice of order also flatters a classifier that is merely fed wrongly.
    if _clearly_better(reordered, right(predicted)) and reordered.float().mean() > 0.6:
        raise UsageError(
            f"{found}, and {reordered.float().mean():.0%} with its classes in another order, so "
            f"the class order looks wrong. Try --classes {','.join(classes[at] for at in order)}."
            f"{advice}"
        )
    if accuracy >= BEYOND_DOUBT and expected_accuracy is None:
        return
    others = {*COMMON, replace(rule, bgr=not rule.bgr)} - {rule}
    results = {other: right(logits(other).argmax(1)) for other in sorted(others, key=str)}
    best = max(results, key=lambda other: int(results[other].sum()))
    if _clearly_better(results[best], right(predicted)):
        raise UsageError(
            f"{found}, and {results[best].float().mean():.0%} with {best.as_options()}, so the "
            f"preprocessing looks wrong.{advice}"
        )
    guessing = float(labels.bincount().max()) / len(labels)
    if expected_accuracy is not None or accuracy < min(0.9, math.sqrt(max(guessing, 0.25))):
        raise UsageError(
            f"{found}, which suggests the wrong preprocessing or class order. Check --size, "
            f"--crop, --mean, --std, --pixel-max, --bgr and --classes.{advice}"
        )


def _clearly_better(candidate: Tensor, given: Tensor) -> bool:
    """McNemar's exact test on the photos where the two differ, and a gain that matters."""
    wins, losses = int((candidate & ~given).sum()), int((given & ~candidate).sum())
    surprising = bool(binom.sf(wins - 1, wins + losses, 0.5) < BY_CHANCE)
    return surprising and wins - losses > CLEAR_GAIN * len(given)


def _lives_up_to(accuracy: float, hits: int, count: int) -> bool:
    return bool(binom.cdf(hits, count, max(0, accuracy - CLEAR_GAIN)) > BY_CHANCE)
