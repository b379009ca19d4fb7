"""Runs the families on one set, each reusing what an earlier one found."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf

import numpy as np
import torch
from rich.markup import escape

from oodguard.examples import Examples
from oodguard.guard import Guard
from oodguard_training.attacks import suites
from oodguard_training.attacks.suites import PAPER_RADIUS
from oodguard_training.attacks.worst_case import Attack, AttackTarget, WorstCase
from oodguard_training.evaluate.config import EvalConfig, Family
from oodguard_training.evaluate.results import Condition, Example, Outcome
from oodguard_training.evaluate.sets import ScoredSet
from oodguard_training.progress import track

EXAMPLES, NEIGHBOURS = 6, 3


def natural(images: ScoredSet, guard: Guard, training: Examples | None, *, is_id: bool) -> Outcome:
    """The clean scores. The examples are the images that the guard is most wrong about."""
    scores = images.scores
    worst = np.argsort(-scores if is_id else scores, kind="stable")[:EXAMPLES].tolist()
    examples = tuple(
        Example(images.caption(images.paths[index]), pixels, scores[index], scores[index], "clean")
        for index, pixels in zip(worst, images.pixels(worst), strict=True)
    )
    if training:
        scored = guard.batcher.stream(images.paths[index] for index in worst)
        examples = tuple(
            replace(example, nearest=tuple(training.nearest(each.result().embedding, NEIGHBOURS)))
            for example, each in zip(examples, scored, strict=True)
        )
    return Outcome(scores, ("clean",) * len(scores), examples)


@dataclass(frozen=True)
class Attacker:
    """Tries to get OOD images accepted, and ID images rejected, at both `thresholds`."""

    target: AttackTarget
    thresholds: tuple[float, float]
    effort: EvalConfig

    def get_accepted(
        self, images: ScoredSet, families: Collection[Family]
    ) -> dict[Condition, Outcome]:
        run = _Run(images, self.target, 1, self.effort)
        corrupted = linf = None
        if Family.CORRUPTION in families or Family.COMPOSITIONAL in families:
            corrupted = run.corruption(report=Family.CORRUPTION in families)
        if Family.LINF in families:
            linf = run.paper_attack(Family.LINF, run.start)
        if Family.COMPOSITIONAL in families and corrupted:
            centred = WorstCase.unattacked(corrupted.pixels, corrupted.scores)
            run.paper_attack(Family.COMPOSITIONAL, centred)
        if Family.STRONG in families:
            run.strong(min(self.thresholds), linf)
        return run.outcomes

    def get_rejected(self, images: ScoredSet) -> dict[Condition, Outcome]:
        run = _Run(images, self.target.negated(), -1, self.effort)
        run.strong(-max(self.thresholds), None)
        return run.outcomes

    def strong_members(self) -> tuple[str, ...]:
        attacks = [
            attack.name
            for radius in self.effort.radii
            for attack in _strong(self.target, radius, self.effort, -inf, torch.Generator())
        ]
        return tuple(dict.fromkeys(attacks))


def _strong(
    target: AttackTarget, radius: int, effort: EvalConfig, goal: float, generator: torch.Generator
) -> list[Attack]:
    budget = {"steps": effort.steps, "restarts": effort.restarts, "queries": effort.queries}
    return suites.strong(target, radius, goal=goal, generator=generator, **budget)


class _Run:
    """The attacks on one set. They all lower `sign` times the score."""

    def __init__(
        self, images: ScoredSet, target: AttackTarget, sign: int, effort: EvalConfig
    ) -> None:
        self.images, self.target, self.sign, self.effort = images, target, sign, effort
        scores = torch.from_numpy(sign * images.scores[: effort.attack_limit])
        clean = torch.from_numpy(images.pixels(range(len(scores)))).permute(0, 3, 1, 2)
        self.start = WorstCase.unattacked(clean.contiguous(), scores)
        self.outcomes: dict[Condition, Outcome] = {}

    def corruption(self, *, report: bool) -> WorstCase:
        case, condition = self.start.copy(), Condition(Family.CORRUPTION)
        self._attempt(case, condition, suites.every_corruption(self._generator()))
        if report:
            self._record(case, condition)
        return case

    def paper_attack(self, family: Family, start: WorstCase) -> WorstCase:
        assert self.target.differentiable is not None
        case, condition = start.copy(), Condition(family, PAPER_RADIUS)
        attack = suites.paper_attack(self.target.differentiable, self._generator())
        self._attempt(case, condition, [attack])
        self._record(case, condition)
        return case

    def strong(self, threshold: float, linf: WorstCase | None) -> None:
        goal = -inf if self.effort.exhaustive else threshold
        # One search through growing radii: what works within a small ball works within a large one.
        case, generator = self.start.copy(), self._generator()
        for radius in sorted(set(self.effort.radii)):
            attacks = _strong(self.target, radius, self.effort, goal, generator)
            if linf and radius >= PAPER_RADIUS:
                case.absorb(linf, "linf")
                attacks = [attack for attack in attacks if attack.name != "linf"]
            self._attempt(case, Condition(Family.STRONG, radius), attacks, goal)
            self._record(case, Condition(Family.STRONG, radius))

    def _generator(self) -> torch.Generator:
        return torch.Generator(self.target.device).manual_seed(self.effort.seed)

    def _attempt(
        self, case: WorstCase, condition: Condition, attacks: Sequence[Attack], goal: float = -inf
    ) -> None:
        size = self.target.batch_size
        firsts = range(0, len(case.clean), size)

        def work() -> Iterator[tuple[Attack, torch.Tensor]]:
            for attack in attacks:
                remaining = case.short_of(goal)
                yield from ((attack, remaining[first : first + size]) for first in firsts)

        description = f"{escape(self.images.name)}, {condition}"
        for attack, batch in track(work(), description, len(attacks) * len(firsts)):
            if len(batch):
                case.attempt(attack, self.target, batch)

    def _record(self, case: WorstCase, condition: Condition) -> None:
        scores = self.sign * case.scores.numpy()
        # The set's order is random, so its first images are typical ones.
        examples = tuple(
            Example(
                name=self.images.caption(self.images.paths[index]),
                pixels=case.pixels[index].permute(1, 2, 0).numpy().copy(),
                score=scores[index],
                clean_score=self.images.scores[index],
                found_by=case.found_by[index],
            )
            for index in range(min(EXAMPLES, len(scores)))
        )
        self.outcomes[condition] = Outcome(scores, tuple(case.found_by), examples)
