"""Lessons, and how their score joins the graph's: ood_score = max(graph's, taught + offset)."""

import hashlib
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, TypeAdapter

from oodguard.calibration.neighbours import Points
from oodguard.calibration.packed import Packed, pack, unpack
from oodguard.calibration.sharing import sharing_offset
from oodguard.calibration.taught_score import Doubles, TaughtScore

TAUGHT_SHARE = 0.75
CLEAR_LIKENESS = 3  # standard deviations
OUTLIERS_PREFIX = "outliers."


class Lesson(BaseModel):
    """Photos that were marked together as never to be accepted."""

    model_config = ConfigDict(frozen=True)

    id: str
    name: str
    examples: tuple[str, ...]

    @classmethod
    def of(cls, name: str, examples: tuple[str, ...]) -> Self:
        digest = hashlib.sha256(" ".join(sorted(examples)).encode()).hexdigest()
        return cls(id=digest[:12], name=name, examples=examples)

    def keeping(self, ids: Container[str]) -> Self:
        return self.model_copy(update={"examples": tuple(e for e in self.examples if e in ids)})


_LESSONS = TypeAdapter(tuple[Lesson, ...])


@dataclass(frozen=True, eq=False)
class Taught:
    """Each array has two rows: the graph's scores, and the taught scores before the offset."""

    lessons: tuple[Lesson, ...]
    packed_score: Packed
    photos: Doubles
    """Of the calibration photos, in the order of the first row."""
    answers: Doubles
    outliers: Mapping[str, Doubles]
    """Of the kinds of reference outlier whose embeddings are known."""
    offset: float = 0.0

    @cached_property
    def score(self) -> TaughtScore:
        return TaughtScore(**unpack(self.packed_score.read()))

    @cached_property
    def examples(self) -> list[str]:
        """Their ids, in the order of the score's first anchors."""
        return [example for lesson in self.lessons for example in lesson.examples]

    def sharing(self, blocks: int) -> Self:
        """Set the offset for a γ just above the `blocks`-th highest calibration score."""
        return replace(self, offset=sharing_offset(self.photos, blocks, TAUGHT_SHARE))

    def combined(self, pairs: Doubles) -> Doubles:
        scores: Doubles = np.maximum(pairs[0], pairs[1] + self.offset)
        return scores

    def applied(self, embeddings: Points, scores: NDArray[np.floating]) -> Doubles:
        """The OOD scores of images, from the graph's outputs."""
        return self.combined(self.score.paired(embeddings, scores))

    def judge(self, embedding: Points, score: float, threshold: float) -> tuple[float, str | None]:
        """The OOD score, and the nearest example if the image is rejected for its likeness."""
        taught, likeness, cosines = self.score.of_one(embedding, score)
        taught += self.offset
        if taught < threshold:
            return max(score, taught), None
        is_decisive = max(score, taught - self.score.mix[0] * likeness) < threshold
        nearest = self.examples[cosines[: len(self.examples)].argmax()]
        return max(score, taught), nearest if is_decisive or likeness >= CLEAR_LIKENESS else None

    def to_file(self) -> bytes:
        """All but the score itself, which is far larger and outlasts a recalibration."""
        return pack(
            {OUTLIERS_PREFIX + kind: pairs for kind, pairs in self.outliers.items()}
            | {"photos": self.photos, "answers": self.answers, "offset": np.array(self.offset)}
            | {"lessons": np.frombuffer(_LESSONS.dump_json(self.lessons), np.uint8)}
        )

    @classmethod
    def from_file(cls, content: bytes, packed_score: Packed) -> Self:
        stored = unpack(content)
        outliers = {
            name.removeprefix(OUTLIERS_PREFIX): pairs
            for name, pairs in stored.items()
            if name.startswith(OUTLIERS_PREFIX)
        }
        lessons, offset = _LESSONS.validate_json(stored["lessons"].tobytes()), stored["offset"]
        return cls(
            lessons, packed_score, stored["photos"], stored["answers"], outliers, float(offset)
        )
