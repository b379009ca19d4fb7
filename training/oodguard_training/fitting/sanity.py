"""Does a user's classifier work on their data, as we have been told to feed and read it?"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import bdtr, bdtrc
from torch import Tensor

from oodguard.errors import UsageError, listing
from oodguard_training.models.normalisation import Normalisation, Normalise
from oodguard_training.progress import say

CHECKED_PHOTOS, MOST_LISTED = 160, 50
SCREENED, FINALISTS = 40, 3  # Each other normalisation is tried on a few photos first.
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

    @cache
    def predict(candidate: Normalisation, count: int = len(images)) -> Tensor:
        parts = images[:count].split(8)
        return torch.cat([classify(Normalise(candidate)(part)).argmax(1) for part in parts])

    def right(predicted: Tensor) -> Tensor:
        return predicted == labels[: len(predicted)]

    def best_alternative() -> Normalisation:
        others = rule.alternatives()
        hopeful = sorted(others, key=lambda other: -int(right(predict(other, SCREENED)).sum()))
        finalists = [other for other in others if other in hopeful[:FINALISTS]]
        best = max(finalists, key=lambda other: int(right(predict(other)).sum()))
        # Accuracy can seldom tell a mean from its reverse, so the likelier of the two is named.
        twin = replace(best, mean=best.mean[::-1], std=best.std[::-1])
        likelier = next(other for other in others if other in (best, twin))
        return best if _clearly_better(right(predict(best)), right(predict(likelier))) else likelier

    predicted = predict(rule)
    accuracy = float(right(predicted).float().mean())
    found = f"The classifier gets {accuracy:.0%} of {len(labels)} training photos right"
    say(found)
    hits = int(right(predicted).sum())
    if expected_accuracy is not None and _lives_up_to(expected_accuracy, hits, len(labels)):
        return
    advice = "" if expected_accuracy else " If this is as it should be, pass --expected-accuracy."

    order = _best_order(predicted, labels, len(classes))
    reordered = right(order[predicted])
    # A free choice of order also flatters a classifier that is merely fed wrongly.
    is_misordered = _clearly_better(reordered, right(predicted)) and reordered.float().mean() > 0.6
    if accuracy >= BEYOND_DOUBT and expected_accuracy is None and not is_misordered:
        return
    best = best_alternative()
    refed = right(predict(best))
    # Swapped channels can swap classes that differ in colour.
    if is_misordered and not _clearly_better(refed, reordered):
        names = [classes[at] for at in order]
        moves = [f"output {at} is {name}" for at, name in enumerate(names) if name != classes[at]]
        fix = f"Try --classes {','.join(names)}."
        if len(names) > MOST_LISTED or any("," in name for name in names):
            fix = f"Give --classes a file in which {listing(moves, MOST_LISTED)}."
        raise UsageError(
            f"{found}, and {reordered.float().mean():.0%} with its classes in another order, so "
            f"the class order looks wrong. {fix}{advice}"
        )
    if _clearly_better(refed, right(predicted)):
        raise UsageError(
            f"{found}, and {refed.float().mean():.0%} with {best.as_options()}, so the "
            f"preprocessing looks wrong. To be sure of it, give --predictions.{advice}"
        )
    guessing = float(labels.bincount().max()) / len(labels)
    if expected_accuracy is not None or accuracy < min(0.9, math.sqrt(max(guessing, 0.25))):
        raise UsageError(
            f"{found}, which suggests the wrong preprocessing or class order. Check --size, "
            f"--crop, --mean, --std, --pixel-max, --bgr and --classes.{advice}"
        )


def _best_order(predicted: Tensor, labels: Tensor, count: int) -> Tensor:
    """The label that suits each output best. Of many outputs, only those with photos may move."""
    known = torch.arange(count) if count <= MOST_LISTED else labels.unique()
    confusion = (predicted == known[:, None]).float() @ (labels[:, None] == known).float()
    order = torch.arange(count)
    order[known] = known[linear_sum_assignment(confusion + torch.eye(len(known)) / 2, True)[1]]
    return order


def _clearly_better(candidate: Tensor, given: Tensor) -> bool:
    """McNemar's exact test on the photos where the two differ, and a gain that matters."""
    wins, losses = int((candidate & ~given).sum()), int((given & ~candidate).sum())
    surprising = bool(bdtrc(wins - 1, wins + losses, 0.5) < BY_CHANCE)
    return surprising and wins - losses > CLEAR_GAIN * len(given)


def _lives_up_to(accuracy: float, hits: int, count: int) -> bool:
    return bool(bdtr(hits, count, max(0, accuracy - CLEAR_GAIN)) > BY_CHANCE)
