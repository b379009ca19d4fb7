"""What to measure, and how hard to try. The command reads this, so it imports nothing heavy."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from oodguard.errors import UsageError


class Family(StrEnum):
    NATURAL = "natural"
    CORRUPTION = "corruption"
    LINF = "linf"
    COMPOSITIONAL = "compositional"
    STRONG = "strong"


GRADIENT_FAMILIES = (Family.LINF, Family.COMPOSITIONAL)


def choose_families(names: Iterable[str], *, add_strong: bool = True) -> tuple[Family, ...]:
    """The families to run: `natural` always, and `strong` beside any other robustness figure."""
    chosen = {Family.NATURAL}
    for name in names:
        if name == "all":
            chosen.update(Family)
        elif name in tuple(Family):
            chosen.add(Family(name))
        else:
            raise UsageError(f"There is no family {name!r}: choose {', '.join(Family)} or all.")
    if add_strong and len(chosen) > 1:
        chosen.add(Family.STRONG)
    return tuple(family for family in Family if family in chosen)


@dataclass(frozen=True)
class Effort:
    """The settings that a figure depends on. Every output records them."""

    limit: int | None = None
    """Images drawn from each folder; all of them if None."""
    attack_limit: int = 200
    """How many of those are corrupted and attacked."""
    radii: tuple[int, ...] = (2, 8)
    """The radii of `strong`, in 1/255 levels."""
    steps: int = 50
    """Gradient steps in each long member of `strong`."""
    restarts: int = 1
    """APGD runs from random starts."""
    queries: int = 200
    """Queries of the gradient-free attack, for each image and radius."""
    exhaustive: bool = False
    """Go on attacking images that are already misjudged at both thresholds."""
    seed: int = 0

    def __post_init__(self) -> None:
        floors = {"limit": 1, "attack_limit": 1, "steps": 1, "restarts": 0, "queries": 1, "seed": 0}
        for name, floor in floors.items():
            value = getattr(self, name)
            if value is not None and value < floor:
                raise UsageError(f"{name} must be at least {floor}, not {value}.")
        if not self.radii or any(radius not in range(1, 256) for radius in self.radii):
            raise UsageError(f"Radii are whole 1/255 levels from 1 to 255, not {self.radii}.")
