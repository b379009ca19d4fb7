"""Two bundles on the same clean photos: paired figures, and the photos whose verdicts differ."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from oodguard.guard import Guard
from oodguard.images import Pixels
from oodguard.text import printable
from oodguard_training.evaluate.results import (
    Answer,
    Change,
    Comparison,
    Disagreement,
    PairedFigure,
)
from oodguard_training.evaluate.sets import ScoredSet
from oodguard_training.metrics import paired_detection, paired_shares

SHOWN_OF_EACH_CHANGE = 6

SetPair = tuple[ScoredSet, ScoredSet]


def compare(
    guard: Guard, other: Guard, inside: SetPair, outsides: Sequence[SetPair], seed: int
) -> Comparison:
    """Each pair of sets holds the same photos in the same order, scored by `guard` and `other`."""
    guards = (guard, other)
    figures: list[PairedFigure] = []
    disagreements: list[Disagreement] = []
    for pair in [inside, *outsides]:
        images, is_id = pair[0], pair is inside
        ours, theirs = map(_answers, guards, pair, strict=True)
        if is_id:
            flags = _id_flags(images, ours), _id_flags(images, theirs)
            measured = {name: paired_shares(flags[0][name], flags[1][name]) for name in flags[0]}
        else:
            accepted = ([not answer.rejected for answer in side] for side in (ours, theirs))
            id_scores, ood_scores = (
                np.stack([each.scores for each in sets]) for sets in (inside, pair)
            )
            at_5, auroc = paired_detection(id_scores, ood_scores, seed)
            measured = {"accepted_at_gamma": paired_shares(*accepted)}
            measured |= {"accepted_at_5": at_5, "auroc": auroc}
        figures += [
            PairedFigure(images.name, is_id, len(ours), name, each.first, each.second, each.change)
            for name, each in measured.items()
        ]
        disagreements += _disagreements(images, is_id, ours, theirs)
    return Comparison(
        against=printable(other.manifest.name),
        digest=other.bundle.digest,
        gamma=other.calibration.threshold,
        figures=tuple(figures),
        disagreements=tuple(disagreements),
    )


def pictures_of(
    comparison: Comparison, inside: ScoredSet, outsides: Sequence[ScoredSet]
) -> Iterator[tuple[Disagreement, Pixels]]:
    """The first few of each change in each set, which are a random sample of them."""
    for images in [inside, *outsides]:
        index_of = {images.caption(path): index for index, path in enumerate(images.paths)}
        shown: Counter[Change] = Counter()
        for each in comparison.disagreements:
            if (each.set, each.is_id) == (images.name, images is inside):
                shown[each.change] += 1
                if shown[each.change] <= SHOWN_OF_EACH_CHANGE:
                    yield each, images.pixels([index_of[each.name]])[0]


def _answers(guard: Guard, images: ScoredSet) -> list[Answer]:
    gamma, least = guard.calibration.threshold, guard.calibration.errors.min_confidence
    columns = images.predictions, images.scores.tolist(), images.confidences.tolist()
    return [
        Answer(label, score, score >= gamma, confidence < least)
        for label, score, confidence in zip(*columns, strict=True)
    ]


def _id_flags(images: ScoredSet, answers: Sequence[Answer]) -> dict[str, NDArray[np.bool_]]:
    """All are shares of every image, since shares of different subsets could not be paired."""
    rejected = np.array([answer.rejected for answer in answers])
    truth = [images.class_of(path) for path in images.paths]
    if None in truth:
        return {"rejected_at_gamma": rejected}
    correct = np.array([a.label == label for a, label in zip(answers, truth, strict=True)])
    certain = ~np.array([answer.uncertain for answer in answers])
    return {
        "rejected_at_gamma": rejected,
        "accuracy": correct,
        "end_to_end_at_gamma": correct & ~rejected,
        "wrong_and_acted_on": ~correct & ~rejected & certain,
    }


def _disagreements(
    images: ScoredSet, is_id: bool, ours: Sequence[Answer], theirs: Sequence[Answer]
) -> Iterator[Disagreement]:
    for path, answer, other in zip(images.paths, ours, theirs, strict=True):
        if change := _change(answer, other):
            yield Disagreement(images.name, is_id, images.caption(path), change, answer, other)


def _change(answer: Answer, other: Answer) -> Change | None:
    if answer.rejected != other.rejected:
        return Change.NEWLY_REJECTED if answer.rejected else Change.NEWLY_ACCEPTED
    if answer.rejected:
        return None
    if answer.label != other.label:
        return Change.OTHER_LABEL
    return Change.OTHER_CERTAINTY if answer.uncertain != other.uncertain else None
