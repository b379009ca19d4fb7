"""Lessons in a bundle that is being made: from a few outliers, or kept from its parent."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from oodguard.calibration import Calibration
from oodguard.teaching.teacher import Example, Teacher, example_embeddings, example_id
from oodguard_training.bundling.draft import Outputs
from oodguard_training.data.photos import Photo, short_name
from oodguard_training.progress import say


@dataclass
class OutlierLesson:
    """Teaches what `oodguard teach` would. Afterwards, `taught` are the examples that it took."""

    examples: list[Example]
    force: bool
    taught: list[Example] = field(default_factory=list)

    def __call__(self, teacher: Teacher) -> Calibration:
        outcome = teacher.teach(self.examples, force=self.force)
        self.taught = outcome.taught
        say(f"Taught it to reject what looks like {len(self.taught)} of the outliers")
        for refusal in outcome.refused:
            say(f"Refused {refusal}")
        return outcome.calibration


def examples_of(photos: Sequence[Photo], outputs: Outputs, classes: Sequence[str]) -> list[Example]:
    rows = zip(photos, outputs["embedding"], outputs["score"], outputs["logits"], strict=True)
    return [
        Example(
            example_id(photo.digest),
            short_name(photo.path),
            embedding,
            float(score),
            classes[logits.argmax()],
        )
        for photo, embedding, score, logits in rows
    ]


def keep_lessons(parent: Calibration, ids: Container[str], teacher: Teacher) -> Calibration:
    lessons = [lesson.keeping(ids) for lesson in parent.lessons]
    return teacher.with_lessons(lessons, example_embeddings(parent))
