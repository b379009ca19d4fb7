"""What an evaluation returns. Its JSON has the same names, less the `evidence`."""

import json
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from oodguard.examples import Neighbour
from oodguard.text import printable
from oodguard_training.evaluate.config import EvalConfig, Family
from oodguard_training.metrics import Detection, Estimate, Scores

CONVENTION = (
    "An image is rejected when its score is at or above the threshold. OOD accepted at 5% ID "
    "rejected is the ATOM paper's FPR at 5% FNR. It cannot be compared with the FPR95 of OpenOOD "
    "or pytorch-ood, which is the ID share rejected when 95% of OOD is caught. AUPR takes OOD as "
    "positive and weighs both sides equally. Intervals are 95%."
)


@dataclass(frozen=True)
class Condition:
    """A family, with its radius in 1/255 levels if it has one."""

    family: Family
    radius: int | None = None

    def __str__(self) -> str:
        return self.family if self.radius is None else f"{self.family} {self.radius}/255"


@dataclass(frozen=True)
class ClassFigures:
    name: str
    images: int
    accuracy: Estimate
    rejected_at_gamma: Estimate


@dataclass(frozen=True)
class IdFigures:
    """Clean ID images. Accuracies are None without class folders, or with one class."""

    name: str
    images: int
    rejected_at_5: Estimate
    rejected_at_gamma: Estimate
    accuracy: Estimate | None
    end_to_end_at_5: Estimate | None
    end_to_end_at_gamma: Estimate | None
    wrong_among_accepted: Estimate | None
    """At γ."""
    uncertain: Estimate | None
    """Of the accepted images. This and the next are None unless the bundle has a `max_error`."""
    wrong_among_certain: Estimate | None
    classes: tuple[ClassFigures, ...]
    risk_coverage: tuple[tuple[float, float], ...]
    """From the most confident accepted image down: the share answered, and of those, wrong."""


@dataclass(frozen=True)
class Row:
    """One OOD set under one condition; with `ood_set` None, the mean over sets."""

    condition: Condition
    ood_set: str | None
    images: int
    figures: Detection
    areas_are_upper_bounds: bool
    """Attacks stopped at acceptance, so the same attacks could push AUROC and AUPR lower."""
    accepted_by: dict[str, int]
    """Of the images accepted at 5% ID rejected, how many owe their score to each attack."""


@dataclass(frozen=True)
class ForcedRejection:
    """ID images under `strong`, by an attacker who wants them rejected."""

    condition: Condition
    images: int
    rejected_at_5: Estimate
    rejected_at_gamma: Estimate


@dataclass(frozen=True)
class AttackRow:
    """`auroc` is keyed by `lid` or `mahalanobis` with `_known` or `_unknown`, and by `bundle`."""

    attack: str
    triples: int
    auroc: dict[str, float | None]
    layers: list[str]
    """What the detectors read, beside the final features."""


@dataclass(frozen=True)
class PairedFigure:
    """One figure of both bundles on one set. `change` is `bundle` less `against`."""

    set: str
    is_id: bool
    images: int
    measure: str
    bundle: float
    against: float
    change: Estimate


class Change(StrEnum):
    """How a photo's verdict changes, from the other bundle to the one under evaluation."""

    NEWLY_REJECTED = "newly_rejected"
    NEWLY_ACCEPTED = "newly_accepted"
    OTHER_LABEL = "other_label"
    OTHER_CERTAINTY = "other_certainty"

    @property
    def words(self) -> str:
        return self.replace("_", " ").capitalize()


@dataclass(frozen=True)
class Answer:
    label: str
    ood_score: float
    rejected: bool
    uncertain: bool

    def __str__(self) -> str:
        if self.rejected:
            return "rejected"
        return printable(self.label) + (", uncertain" if self.uncertain else "")


@dataclass(frozen=True)
class Disagreement:
    set: str
    is_id: bool
    name: str
    change: Change
    bundle: Answer
    against: Answer


@dataclass(frozen=True)
class Comparison:
    """Another bundle on the same clean photos. Each is judged at its own γ."""

    against: str
    digest: str
    gamma: float
    figures: tuple[PairedFigure, ...]
    disagreements: tuple[Disagreement, ...]


@dataclass(frozen=True)
class Example:
    name: str
    pixels: NDArray[np.uint8]
    score: float
    clean_score: float
    found_by: str
    nearest: tuple[Neighbour, ...] = ()
    """Training photos, if a folder of them was given."""


@dataclass(frozen=True)
class Outcome:
    """Each image's score under one condition, the attack that gave it, and a few to look at."""

    scores: Scores
    found_by: tuple[str, ...]
    examples: tuple[Example, ...]


@dataclass(frozen=True)
class Evidence:
    """What the figures were computed from. An image has the same index under every condition."""

    inside: dict[Condition, Outcome] = field(default_factory=dict)
    outside: dict[str, dict[Condition, Outcome]] = field(default_factory=dict)
    disagreements: list[tuple[Disagreement, NDArray[np.uint8]]] = field(default_factory=list)
    """A few of the comparison's, with their pixels."""


@dataclass(frozen=True)
class Evaluation:
    bundle: str
    digest: str
    gamma: float
    threshold_at_5: float
    effort: EvalConfig
    device: str
    strong_members: tuple[str, ...]
    sets_in_mean: tuple[str, ...]
    id: IdFigures
    ood: tuple[Row, ...]
    forced_rejections: tuple[ForcedRejection, ...]
    adversarial: tuple[AttackRow, ...]
    notes: tuple[str, ...]
    evidence: Evidence = field(repr=False, compare=False)
    comparison: Comparison | None = None

    def figures(
        self, family: str, ood_set: str | None = None, radius: int | None = None
    ) -> Detection:
        """One set's figures, or the mean's; for `strong`, at the largest radius unless told."""
        for row in reversed(self.ood):
            is_wanted = (row.condition.family, row.ood_set) == (family, ood_set)
            if is_wanted and radius in (None, row.condition.radius):
                return row.figures
        raise KeyError(f"Nothing was measured for {family=}, {ood_set=} and {radius=}.")

    def to_json(self) -> str:
        content = asdict(replace(self, evidence=Evidence()))
        del content["evidence"]
        return json.dumps({"convention": CONVENTION, **content}, indent=2, allow_nan=False) + "\n"
