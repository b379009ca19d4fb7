"""Measure a bundle: on clean images, under corruptions, and against attacks."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from oodguard.bundle.files import WEIGHTS
from oodguard.calibration import Calibration
from oodguard.errors import UsageError, listing
from oodguard.examples import Examples
from oodguard.guard import Guard
from oodguard.options import Device
from oodguard.text import printable
from oodguard_training.attacks.suites import PAPER_RADIUS
from oodguard_training.evaluate.adversarial import adversarial
from oodguard_training.evaluate.certified import certify, is_hardened
from oodguard_training.evaluate.comparison import compare, pictures_of
from oodguard_training.evaluate.config import (
    GRADIENT_FAMILIES,
    ROBUSTNESS_FAMILIES,
    EvalConfig,
    Family,
    choose_families,
)
from oodguard_training.evaluate.families import Attacker, natural
from oodguard_training.evaluate.figures import Figures
from oodguard_training.evaluate.results import AttackRow, Condition, Evaluation, Evidence, IdFigures
from oodguard_training.evaluate.sets import (
    ImageSet,
    ScoredSet,
    check_classes,
    name_folders,
    score_set,
)
from oodguard_training.evaluate.target import build_target, doubts_about
from oodguard_training.guards.weights import restore_guard
from oodguard_training.metrics import PAPER_REJECT_RATE
from oodguard_training.options import Folder
from oodguard_training.progress import track
from oodguard_training.tensors import torch_device

__all__ = ["Evaluation", "evaluate"]

CLEAN = Condition(Family.NATURAL)


def evaluate(
    bundle: Folder,
    id_folder: Folder,
    ood: Sequence[Folder] | Mapping[str, Folder],
    families: Iterable[str] = (),
    effort: EvalConfig | None = None,
    *,
    against: Folder | None = None,
    examples: Folder | None = None,
    reference: Folder | None = None,
    apart: Collection[str] = (),
    add_strong: bool = True,
    skip_unusable: bool = False,
    device: Device = "auto",
    batch_size: int | None = None,
) -> Evaluation:
    """Evaluate `bundle` on held-out ID photos and on OOD folders, which a mapping can name.

    The sets named in `apart` are reported beside the mean and not counted in it. `reference`
    holds training photos for the family `adversarial`. `against` is a bundle to compare with,
    and `examples` holds training photos to show beside the report's images.
    """
    if batch_size is not None and batch_size < 1:
        raise UsageError(f"batch_size must be at least 1, not {batch_size}.")
    chosen = choose_families(families, add_strong=add_strong)
    needs_ood = chosen[1:] != (Family.ADVERSARIAL,) and (against is None or len(chosen) > 1)
    if isinstance(ood, str | os.PathLike) or (needs_ood and not ood):
        raise UsageError(
            "Give a list of OOD folders, as --ood; only adversarial and --against need none."
        )
    guard = Guard.load(bundle, device)
    other = None if against is None else Guard.load(against, device)
    if Family.STRONG in chosen and is_hardened(guard):
        chosen = choose_families([*chosen, Family.CERTIFIED])
    if Family.ADVERSARIAL in chosen:
        _require_weights(guard, [Family.ADVERSARIAL])
    effort = effort or EvalConfig()
    if wants_gradients := [family for family in chosen if family in GRADIENT_FAMILIES]:
        _require_weights(guard, wants_gradients)
        # `strong` must stand beside the paper's attack at the paper's radius.
        effort = replace(effort, radii=tuple(sorted({*effort.radii, PAPER_RADIUS})))

    # All that can be wrong with the input shows before the first slow attack.
    id_name, id_path = name_folders([Path(id_folder)]).popitem()
    id_images = ImageSet.draw(id_name, id_path, effort, is_id=True)
    check_classes(id_images, guard.manifest.classes)
    references = None if reference is None else ImageSet.draw("reference", Path(reference), effort)
    if references:
        check_classes(references, guard.manifest.classes)
    ood_images = _draw_ood(ood, id_path, effort)
    in_mean = _sets_in_mean([images.name for images in ood_images], apart)
    training = None if examples is None else _index(guard, Path(examples))
    inside, *outsides = scored = [
        score_set(guard, images, skip_unusable=skip_unusable) for images in [id_images, *ood_images]
    ]
    notes = [note for images in scored for note in images.skipped]
    if training and not training.fitted:
        notes.append("The bundle was fitted on none of the examples shown as nearest photos.")
    comparison = None
    if other:
        called = f"the other bundle, {printable(other.manifest.name)},"
        theirs = [score_set(other, s, skip_unusable=skip_unusable, called=called) for s in scored]
        # Every figure is then of the photos that both bundles can be judged on.
        pairs = [(ours.only(each.paths), each) for ours, each in zip(scored, theirs, strict=True)]
        inside, *outsides = (ours for ours, _ in pairs)
        comparison = compare(guard, other, pairs[0], pairs[1:], effort.seed)
        notes += [note for images in theirs for note in images.skipped]
        notes += _classes_unknown_to(other, inside)

    figures = Figures(inside.scores, guard.calibration.threshold, effort)
    evidence = Evidence(
        inside={CLEAN: natural(inside, guard, training, is_id=True)},
        outside={s.name: {CLEAN: natural(s, guard, training, is_id=False)} for s in outsides},
        disagreements=list(pictures_of(comparison, inside, outsides)) if comparison else [],
    )
    if len(inside.scores) * PAPER_REJECT_RATE < 1:
        notes.append("With fewer than 20 ID images, the 5% threshold rejects none of them.")

    strong_members: tuple[str, ...] = ()
    if not set(chosen).isdisjoint(ROBUSTNESS_FAMILIES):
        gradients = bool(wants_gradients) or Family.STRONG in chosen
        target = build_target(guard, torch_device(device), batch_size, gradients=gradients)
        attacker = Attacker(target, (figures.threshold_at_5, figures.gamma), effort)
        if gradients:
            notes += doubts_about(target, guard, inside)
        for images in outsides:
            evidence.outside[images.name] |= attacker.get_accepted(images, chosen)
        if Family.STRONG in chosen:
            evidence.inside.update(attacker.get_rejected(inside))
            strong_members = attacker.strong_members()
        else:
            notes.append("strong was not run, so these figures are no evidence of robustness.")

    if Family.CERTIFIED in chosen:
        for images in outsides:
            evidence.outside[images.name] |= certify(guard, images, effort)
        if not is_hardened(guard):
            notes.append("Nothing can be proven of this bundle: `oodguard harden` adds the proof.")

    attacks: tuple[AttackRow, ...] = ()
    if Family.ADVERSARIAL in chosen:
        network, manifest = restore_guard(guard.bundle), guard.manifest
        attacks = adversarial(
            network,
            manifest.input,
            manifest.classes,
            inside,
            references,
            effort,
            torch_device(device),
        )
    id_figures = figures.id_figures(inside, guard)
    notes += _broken_promises(id_figures, guard.calibration)
    return Evaluation(
        bundle=printable(guard.manifest.name),
        digest=guard.bundle.digest,
        gamma=figures.gamma,
        threshold_at_5=figures.threshold_at_5,
        effort=effort,
        device=guard.engine.device,
        strong_members=strong_members,
        sets_in_mean=in_mean,
        id=id_figures,
        ood=tuple(figures.rows(evidence.outside, in_mean)),
        forced_rejections=tuple(
            figures.forced_rejection(condition, outcome)
            for condition, outcome in evidence.inside.items()
            if condition != CLEAN
        ),
        adversarial=attacks,
        notes=tuple(notes),
        evidence=evidence,
        comparison=comparison,
    )


def _index(guard: Guard, folder: Path) -> Examples:
    return Examples.index(
        guard, folder, lambda paths: track(guard.batcher.stream(paths), "Examples", len(paths))
    )


def _classes_unknown_to(other: Guard, inside: ScoredSet) -> list[str]:
    found = {label for path in inside.paths if (label := inside.class_of(path))}
    if not (unknown := sorted(found - set(other.manifest.classes))):
        return []
    return [
        f"{printable(other.manifest.name)} does not know {listing(unknown, 10)}, so it can only "
        "reject those ID images or get them wrong."
    ]


def _broken_promises(inside: IdFigures, calibration: Calibration) -> list[str]:
    (low, high), rejected, notes = calibration.interval(), inside.rejected_at_gamma, []
    if not low <= rejected.value <= high:
        beyond_chance = rejected.low > high or rejected.high < low
        cause = (
            "They differ from the calibration photos: recalibrate on photos like them."
            if beyond_chance
            else f"With {inside.images} images, that may be chance."
        )
        notes.append(
            f"γ rejects {rejected.value:.1%} of these ID images, which is outside the promised "
            f"{low:.1%} to {high:.1%}. {cause}"
        )
    wrong, most = inside.wrong_among_certain, calibration.errors.max_error
    if wrong and most is not None and wrong.low > most:
        notes.append(
            f"{wrong.value:.1%} of the answers that are neither rejected nor uncertain are wrong, "
            f"which is more than the promised {most:.1%}."
        )
    return notes


def _require_weights(guard: Guard, families: Sequence[Family]) -> None:
    if not guard.bundle.has(WEIGHTS):
        raise UsageError(
            f"Cannot run {' or '.join(families)}: that takes gradients, and the bundle "
            f"{guard.manifest.name} has no {WEIGHTS} to rebuild its network from. It supports "
            "natural, corruption, and the gradient-free attack of strong."
        )


def _draw_ood(
    ood: Sequence[Folder] | Mapping[str, Folder], id_folder: Path, effort: EvalConfig
) -> list[ImageSet]:
    if isinstance(ood, Mapping):
        folders = {printable(name): Path(folder) for name, folder in ood.items()}
    else:
        folders = name_folders([Path(folder) for folder in ood])
    for folder in folders.values():
        ours, theirs = id_folder.resolve(), folder.resolve()
        if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
            raise UsageError(f"The OOD folder {folder} overlaps the ID folder {id_folder}.")
    return [ImageSet.draw(name, folder, effort) for name, folder in folders.items()]


def _sets_in_mean(names: Sequence[str], apart: Collection[str]) -> tuple[str, ...]:
    if unknown := sorted(set(apart) - set(names)):
        raise UsageError(f"No OOD set is called {listing(unknown)}. They are: {listing(names)}.")
    if names and set(apart) == set(names):
        raise UsageError("At least one OOD set must be left in the mean.")
    return tuple(name for name in names if name not in apart)
