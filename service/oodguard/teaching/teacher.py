"""From examples to a new calibration. Every way of teaching goes through here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from oodguard.calibration import Calibration
from oodguard.calibration.embeddings import NO_FOLD, Bank, HeldOutEmbeddings
from oodguard.calibration.neighbours import Points, unit
from oodguard.calibration.outliers import LEFT_OUT, ReferenceOutliers, check_change
from oodguard.calibration.packed import Packed, pack
from oodguard.calibration.taught import Lesson, Taught
from oodguard.calibration.taught_score import TaughtScore
from oodguard.errors import InvalidValueError, KnownClassError, TooLargeError, listing
from oodguard.text import printable

MOST_EXAMPLES, LONGEST_NAME = 256, 100
SAME_PHOTO = 0.995  # cosine, once centred
# An example looks known if more than TYPICAL of familiar photos score higher, and the other
# examples vouch for it less than for the top UNSUPPORTED of training photos. Where most examples
# look known, the lesson is refused. Otherwise it takes CLEARLY_TYPICAL to leave one out.
TYPICAL, CLEARLY_TYPICAL, UNSUPPORTED = 0.25, 0.35, 0.02


@dataclass(frozen=True, eq=False)
class Example:
    """A photo to reject, with what the graph says of it."""

    id: str
    name: str
    embedding: Points
    score: float
    label: str
    is_fitted: bool = False


@dataclass(frozen=True)
class Refusal:
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


@dataclass(frozen=True, eq=False)
class Outcome:
    calibration: Calibration
    lesson: Lesson
    taught: list[Example]
    refused: list[Refusal]


@dataclass(frozen=True, eq=False)
class Teacher:
    """A calibration, with the embeddings that it takes to change its lessons."""

    calibration: Calibration
    bank: Bank
    held_out: HeldOutEmbeddings
    outliers: ReferenceOutliers
    outlier_embeddings: Mapping[str, Points]

    def teach(self, examples: Sequence[Example], name: str = "", *, force: bool = False) -> Outcome:
        """Add a lesson, less the examples that would do harm. If most would, add none."""
        if len(name) > LONGEST_NAME or printable(name) != name:
            raise InvalidValueError(
                f"A lesson's name is up to {LONGEST_NAME} printable characters."
            )
        check_room(self.calibration, len(examples))
        reasons = self._repeats(examples)
        fresh = [each for each in examples if each not in reasons]
        known = self._known(fresh, force=force)
        reasons |= known
        refused = [Refusal(each.name, reasons[each]) for each in examples if each in reasons]
        named = listing([str(each) for each in refused], MOST_EXAMPLES)
        if 2 * len(known) > len(fresh) and (not force or len(known) == len(fresh)):
            advice = "" if force else " If you are sure of them, pass --force (`force` over HTTP)."
            raise KnownClassError(
                f"Nothing was taught: {len(known)} of {len(fresh)} examples look like a known "
                f"class. {named}{advice}"
            )
        if not (kept := [each for each in fresh if each not in known]):
            raise InvalidValueError(f"Nothing was taught: there is no new example. {named}")
        lesson = Lesson.of(name, tuple(each.id for each in kept))
        after = self.with_lessons(
            [*self.calibration.lessons, lesson], {e.id: e.embedding for e in kept}
        )
        if not force:
            self._check_outliers(after, [each.name for each in kept])
        return Outcome(after, lesson, kept, refused)

    def with_lessons(self, lessons: Sequence[Lesson], new: Mapping[str, Points]) -> Calibration:
        """Calibrate for exactly these lessons, whose examples are taught already or `new`."""
        untaught = self.calibration.untaught()
        if not (lessons := [lesson for lesson in lessons if lesson.examples]):
            return untaught
        known = example_embeddings(self.calibration) | dict(new)
        examples = unit(np.array([known[each] for lesson in lessons for each in lesson.examples]))
        score = TaughtScore.fit(self.bank, examples, untaught.scores)[0]

        held, answers = self.held_out, untaught.errors.answers
        rows = np.concatenate([held.calibration_rows, held.answer_rows[: len(answers)]])
        points, scores = held.points[rows], np.concatenate([untaught.scores, answers["score"]])
        pairs = score.paired(points, scores)
        for fold in set(held.folds[rows].tolist()) - {NO_FOLD}:
            without = TaughtScore.fit(self.bank.without(fold), examples, untaught.scores)[0]
            own = held.folds[rows] == fold
            pairs[:, own] = without.paired(points[own], scores[own])
        outliers = {
            kind: score.paired(embeddings, self.outliers.scores[kind])
            for kind, embeddings in self.outlier_embeddings.items()
        }
        photos, answered = np.hsplit(pairs, [len(untaught.scores)])
        packed = Packed.of(pack(score.to_arrays()))
        return untaught.with_taught(Taught(tuple(lessons), packed, photos, answered, outliers))

    def _repeats(self, examples: Sequence[Example]) -> dict[Example, str]:
        reasons, earlier = {}, dict.fromkeys(example_embeddings(self.calibration), "")
        for each in examples:
            if (first := earlier.get(each.id)) is None:
                earlier[each.id] = each.name or each.id
            else:
                reasons[each] = f"It repeats {first}." if first else "It is taught already."
        return reasons

    def _known(self, examples: Sequence[Example], *, force: bool) -> dict[Example, str]:
        if not examples:
            return {}
        untaught, earlier = self.calibration.untaught(), example_embeddings(self.calibration)
        points = unit(np.array([*(each.embedding for each in examples), *earlier.values()]))
        score, likeness = TaughtScore.fit(self.bank, points, untaught.scores)
        support = np.quantile(likeness[len(points) :], 1 - UNSUPPORTED)
        to_held_out = score.directions[: len(examples)] @ score.centred(self.held_out.points).T
        reasons, doubtful = {}, set()
        for each, own, closest in zip(examples, likeness, to_held_out.max(1), strict=False):
            if each.is_fitted:
                reasons[each] = "The model was fitted on this photo."
            elif closest > SAME_PHOTO:
                reasons[each] = "It is one of the familiar photos that set γ."
            elif not force and own < support and untaught.p_value(each.score) > TYPICAL:
                reasons[each] = f"It looks like the known class {each.label}."
                if untaught.p_value(each.score) <= CLEARLY_TYPICAL:
                    doubtful.add(each)
        if 2 * len(reasons) > len(examples):
            return reasons
        return {each: reason for each, reason in reasons.items() if each not in doubtful}

    def _check_outliers(self, after: Calibration, suspects: Sequence[str]) -> None:
        before = self.outliers.accepted_by(self.calibration)
        before.pop(LEFT_OUT, None)  # Under lessons, that figure is only an upper bound.
        cause = "the examples are so like familiar photos that they use up the reject rate"
        check_change(before, self.outliers.accepted_by(after), cause, suspects, may_be_luck=True)


def example_id(pixel_digest: int) -> str:
    return f"{pixel_digest:016x}"


def check_room(calibration: Calibration, count: int) -> None:
    if (taught := sum(len(each.examples) for each in calibration.lessons)) + count > MOST_EXAMPLES:
        raise TooLargeError(
            f"A guard holds at most {MOST_EXAMPLES} examples: it has {taught}, and these are "
            f"{count}. Give fewer or remove a lesson; `fit --outliers` takes thousands."
        )


def example_embeddings(calibration: Calibration) -> dict[str, Points]:
    if (taught := calibration.taught) is None:
        return {}
    return dict(zip(taught.examples, taught.score.anchors.astype(np.float32), strict=False))
