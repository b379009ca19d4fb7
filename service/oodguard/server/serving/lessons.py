"""Lessons as revisions of the live γ. All of this blocks, so run it off the event loop."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from oodguard.calibration import Calibration
from oodguard.calibration.neighbours import Points
from oodguard.calibration.taught import Lesson
from oodguard.errors import CannotTeachError, NotFoundError
from oodguard.guard import Guard
from oodguard.images import png_of
from oodguard.server.monitoring.logs import log
from oodguard.server.protocol.schemas import ChangeRequest
from oodguard.server.protocol.teaching_schemas import LessonRequest
from oodguard.server.protocol.uploads import NamedFile
from oodguard.server.serving.thresholds import Change, LiveThreshold
from oodguard.server.state.examples import ExampleStore
from oodguard.server.state.revisions import Revision
from oodguard.teaching.sources import (
    read_examples,
    require_teachable,
    teacher_for,
    why_not_teachable,
)
from oodguard.teaching.teacher import Outcome, check_room
from oodguard.text import printable

LONGEST_FILE_NAME = 200

Derived = tuple[Calibration, list[int] | None]


@dataclass(frozen=True)
class LiveLessons:
    """One served model's lessons."""

    guard: Guard
    threshold: LiveThreshold
    photos: ExampleStore

    def teach(self, files: Sequence[NamedFile], asked: LessonRequest) -> tuple[Change, Outcome]:
        self.threshold.refresh()
        require_teachable(self.guard, self.threshold.current.calibration)
        check_room(self.threshold.current.calibration, len(files))
        named = [(printable(file.name[-LONGEST_FILE_NAME:]), file.content) for file in files]
        examples, pixels = read_examples(self.guard, named)
        spec, outcomes = self.guard.manifest.input, []

        def derive(old: Revision) -> Derived:
            teacher = teacher_for(self.guard, old.calibration)
            outcomes.append(outcome := teacher.teach(examples, asked.name, force=asked.force))
            if not asked.dry_run:
                self.photos.add(
                    {e.id: (e.name, png_of(pixels[e.id], spec)) for e in outcome.taught}
                )
            return outcome.calibration, old.class_counts

        return self.threshold.change(derive, "lesson", asked), outcomes[-1]

    def remove(self, lesson_id: str, asked: ChangeRequest) -> Change:
        def derive(old: Revision) -> Derived:
            rest = [lesson for lesson in old.calibration.lessons if lesson.id != lesson_id]
            if len(rest) == len(old.calibration.lessons):
                raise NotFoundError(f"There is no lesson {lesson_id!r} in revision {old.number}.")
            return self._with_lessons(old.calibration, rest, {}), old.class_counts

        return self.threshold.change(derive, "lesson removed", asked)

    def take_over(self, earlier: LiveLessons, *, dry_run: bool) -> None:
        """Learn the lessons that the server taught `earlier`, and forget those that it removed.

        Lessons that came in a bundle stay with it, since their photos are unknown. A dry run
        changes this object's threshold, and not the store.
        """
        earlier.threshold.refresh()
        source, standing = earlier.threshold.current, self.threshold.current.calibration
        live, own = source.calibration.lessons, earlier.guard.calibration.lessons
        removed: set[str] = set()
        if standing.lessons:
            ever = (each.calibration.lessons for each in earlier.threshold.store.history())
            removed = _ids(chain.from_iterable(ever)) - _ids(live)
        kept = [lesson for lesson in standing.lessons if lesson.id not in removed]
        missing = [lesson for lesson in live if lesson.id not in _ids([*own, *kept])]
        new = self._embedded_again(missing, kept, earlier.guard.manifest.classes)

        def derive(old: Revision) -> Derived:
            lessons = [lesson for lesson in old.calibration.lessons if lesson.id not in removed]
            lessons += [each.keeping(new) for each in missing if each.id not in _ids(lessons)]
            return self._with_lessons(old.calibration, lessons, new), old.class_counts

        if new or len(kept) < len(standing.lessons):
            asked = ChangeRequest(dry_run=dry_run)
            change = self.threshold.change(derive, "lessons carried over", asked)
            if dry_run:
                self.threshold.suppose(change.after)

    def _embedded_again(
        self, lessons: Sequence[Lesson], known: Sequence[Lesson], classes: Collection[str]
    ) -> dict[str, Points]:
        """This model's embeddings of the examples, less those that it is now meant to accept."""
        if not lessons:
            return {}
        calibration = self.threshold.current.calibration
        if problem := why_not_teachable(self.guard, calibration):
            raise CannotTeachError(
                f"Nothing was changed, since the live lessons would be lost. {problem} To swap "
                "without the lessons, first remove them with `oodguard lessons --remove`."
            )
        wanted = _examples(lessons) - _examples(known)
        threshold, embeddings = calibration.untaught().threshold, {}
        # Named by their ids, which must stay though another input size gives other pixels.
        for example in read_examples(self.guard, list(self.photos.pngs(wanted).items()))[0]:
            is_new_class = example.label not in classes and example.score < threshold
            if example.is_fitted or is_new_class:
                message = "a taught example is of one of this model's classes, and is not carried"
                log(message, logging.WARNING, example=example.name, label=example.label)
            else:
                embeddings[example.name] = example.embedding
        return embeddings

    def _with_lessons(
        self, calibration: Calibration, lessons: Sequence[Lesson], new: Mapping[str, Points]
    ) -> Calibration:
        if not _examples(lessons):
            return calibration.untaught()
        return teacher_for(self.guard, calibration).with_lessons(lessons, new)


def _ids(lessons: Iterable[Lesson]) -> set[str]:
    return {lesson.id for lesson in lessons}


def _examples(lessons: Iterable[Lesson]) -> set[str]:
    return {example for lesson in lessons for example in lesson.examples}
