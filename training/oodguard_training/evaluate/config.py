"""What to measure, and how hard to try."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from oodguard.errors import UsageError
from oodguard_training.options import Config, option

EFFORT = "Effort"


class Family(StrEnum):
    NATURAL = "natural"
    CORRUPTION = "corruption"
    LINF = "linf"
    COMPOSITIONAL = "compositional"
    STRONG = "strong"
    CERTIFIED = "certified"
    ADVERSARIAL = "adversarial"


# These change the OOD images. `adversarial` attacks the classifier on ID images instead.
ROBUSTNESS_FAMILIES = (Family.CORRUPTION, Family.LINF, Family.COMPOSITIONAL, Family.STRONG)
GRADIENT_FAMILIES = (Family.LINF, Family.COMPOSITIONAL)


def choose_families(names: Iterable[str], *, add_strong: bool = True) -> tuple[Family, ...]:
    """The families to run: `natural` always, and `strong` beside any other robustness figure."""
    chosen = {Family.NATURAL}
    for name in names:
        if name == "all":
            chosen.update(ROBUSTNESS_FAMILIES)
        elif name in tuple(Family):
            chosen.add(Family(name))
        else:
            raise UsageError(f"There is no family {name!r}: choose {', '.join(Family)} or all.")
    if add_strong and not chosen.isdisjoint((*ROBUSTNESS_FAMILIES, Family.CERTIFIED)):
        chosen.add(Family.STRONG)
    return tuple(family for family in Family if family in chosen)


def _levels(text: str) -> tuple[int, ...]:
    return tuple(sorted({int(word) for word in text.split(",")}))


@dataclass(frozen=True)
class EvalConfig(Config):
    """The settings that a figure depends on. Every output records them."""

    limit: int | None = option(None, "Images drawn from each folder; else all.", EFFORT, least=1)
    attack_limit: int = option(
        200, "How many of those are corrupted and attacked.", EFFORT, least=1
    )
    radii: tuple[int, ...] = option(
        (2, 8), "Of strong and certified, in whole 1/255 levels.", EFFORT, parse=_levels
    )
    steps: int = option(50, "Gradient steps in each long attack of strong.", EFFORT, least=1)
    restarts: int = option(1, "APGD runs from random starts.", EFFORT, least=0)
    queries: int = option(200, "Queries of the gradient-free attack.", EFFORT, least=1)
    exhaustive: bool = option(False, "Keep attacking misjudged images.", EFFORT)
    seed: int = option(0, "Seeds the samples and the attacks.", EFFORT, least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.radii or any(radius not in range(1, 256) for radius in self.radii):
            raise UsageError(f"Radii are whole 1/255 levels from 1 to 255, not {self.radii}.")
