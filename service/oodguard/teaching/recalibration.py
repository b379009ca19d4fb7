"""Keeping the lessons, and the means to change them, when other photos come to set γ."""

from dataclasses import replace

import numpy as np

from oodguard.bundle import Bundle
from oodguard.calibration import Calibration
from oodguard.calibration.embeddings import HeldOutEmbeddings
from oodguard.calibration.held_out import HeldOut
from oodguard.calibration.outliers import stop_change
from oodguard.calibration.packed import Packed, pack
from oodguard.calibration.taught import TAUGHT_SHARE
from oodguard.teaching.sources import held_out_embeddings

OF_A_TAUGHT_KIND = 5  # standard deviations of likeness


def succeed(
    bundle: Bundle, old: Calibration, new: Calibration, held: HeldOutEmbeddings | None
) -> Calibration:
    """Give `new`, which knows of no lessons, those of `old`. `held` is of its own photos."""
    # Photos with no labels say nothing of errors, so the last labelled ones still count.
    keeps_answers = not len(new.errors.answers)
    scores = new.errors.answers["score"]
    if keeps_answers:
        new = replace(new, errors=old.untaught().errors)
    if held is None:
        return new
    taught = old.taught
    if taught:
        photos = taught.score.paired(held.points[held.calibration_rows], new.scores)
        answers = taught.score.paired(held.points[held.answer_rows], scores)
        taught = replace(
            taught, photos=photos, answers=taught.answers if keeps_answers else answers
        )
    if keeps_answers and (earlier := held_out_embeddings(bundle, old)):
        rows = earlier.answer_rows
        held = held.with_answers(earlier.points[rows], earlier.folds[rows])
    return replace(new, embeddings=Packed.of(pack(held.to_arrays()))).with_taught(taught)


def check_lessons_hold(new: Calibration, held: HeldOut) -> None:
    """Stop a γ from so many photos of a taught kind that it would let that kind in again."""
    if new.taught is None or held.points is None:
        return
    likeness = new.taught.score.outputs(held.points)[:, 0]
    alike = np.count_nonzero(likeness >= OF_A_TAUGHT_KIND)
    if alike > max(1, TAUGHT_SHARE * new.reject_rate * len(likeness)):
        cause = f"{alike} of the photos look like the taught examples"
        suspects = [held.names[at] for at in np.argsort(-likeness)[:alike]]
        stop_change("The guard would accept what it was taught to reject", cause, suspects)
