"""Measure a bundle: on clean images, under corruptions, and against attacks."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from oodguard.bundle.files import WEIGHTS
from oodguard.errors import UsageError, listing
from oodguard.guard import Guard
from oodguard.options import Device
from oodguard.text import printable
from oodguard_training.attacks.suites import PAPER_RADIUS
from oodguard_training.evaluation.effort import GRADIENT_FAMILIES, Effort, Family, choose_families
from oodguard_training.evaluation.families import Attacker, natural
from oodguard_training.evaluation.results import Condition, Evaluation, Evidence
from oodguard_training.evaluation.sets import ImageSet, check_classes, name_folders, score_set
from oodguard_training.evaluation.summary import Summary
from oodguard_training.evaluation.victim import build_victim, doubts_about
from oodguard_training.metrics import PAPER_REJECT_RATE
from oodguard_training.tensors import torch_device

__all__ = ["Effort", "Evaluation", "Family", "evaluate"]

Folder = str | os.PathLike[str]
CLEAN = Condition(Family.NATURAL)


def evaluate(
    bundle: Folder,
    id_folder: Folder,
    ood: Sequence[Folder] | Mapping[str, Folder],
    families: Iterable[str] = (),
    effort: Effort | None = None,
    *,
    apart: Collection[str] = (),
    add_strong: bool = True,
    skip_unusable: bool = False,
    device: Device = "auto",
    batch_size: int | None = None,
) -> Evaluation:
    """Evaluate `bundle` on held-out ID photos and on OOD folders, which a mapping can name.

    The sets named in `apart` are reported beside the mean and not counted in it.
    """
    if batch_size is not None and batch_size < 1:
        raise UsageError(f"batch_size must be at least 1, not {batch_size}.")
    guard = Guard.load(bundle, device)
    chosen = choose_families(families, add_strong=add_strong)
    effort = effort or Effort()
    if wants_gradients := [family for family in chosen if family in GRADIENT_FAMILIES]:
        _require_weights(guard, wants_gradients)
        # `strong` must stand beside the paper's attack at the paper's radius.
        effort = replace(effort, radii=tuple(sorted({*effort.radii, PAPER_RADIUS})))

    # All that can be wrong with the input shows before the first slow attack.
    id_name, id_path = name_folders([Path(id_folder)]).popitem()
    id_images = ImageSet.draw(id_name, id_path, effort)
    check_classes(id_images, guard.manifest.classes)
    ood_images = _draw_ood(ood, id_path, effort)
    in_mean = _sets_in_mean([images.name for images in ood_images], apart)
    inside, *outsides = (
        score_set(guard, images, skip_unusable=skip_unusable) for images in [id_images, *ood_images]
    )

    summary = Summary(inside.scores, guard.calibration.threshold, effort)
    evidence = Evidence(
        inside={CLEAN: natural(inside, is_id=True)},
        outside={images.name: {CLEAN: natural(images, is_id=False)} for images in outsides},
    )
    notes = [note for images in (inside, *outsides) for note in images.skipped]
    if len(inside.scores) * PAPER_REJECT_RATE < 1:
        notes.append("With fewer than 20 ID images, the 5% threshold rejects none of them.")

    strong_members: tuple[str, ...] = ()
    if chosen != (Family.NATURAL,):
        gradients = bool(wants_gradients) or Family.STRONG in chosen
        victim = build_victim(guard, torch_device(device), batch_size, gradients=gradients)
        attacker = Attacker(victim, (summary.threshold_at_5, summary.gamma), effort)
        if gradients:
            notes += doubts_about(victim, guard, inside)
        for images in outsides:
            evidence.outside[images.name] |= attacker.get_accepted(images, chosen)
        if Family.STRONG in chosen:
            evidence.inside.update(attacker.get_rejected(inside))
            strong_members = attacker.strong_members()
        else:
            notes.append("strong was not run, so these figures are no evidence of robustness.")

    labels = [label for path in inside.paths if (label := inside.class_of(path))]
    return Evaluation(
        bundle=printable(guard.manifest.name),
        digest=guard.bundle.digest,
        gamma=summary.gamma,
        threshold_at_5=summary.threshold_at_5,
        effort=effort,
        device=guard.engine.device,
        strong_members=strong_members,
        sets_in_mean=in_mean,
        id=summary.id_figures(inside.name, labels or None, inside.predictions),
        ood=tuple(summary.rows(evidence.outside, in_mean)),
        forced_rejections=tuple(
            summary.forced_rejection(condition, outcome)
            for condition, outcome in evidence.inside.items()
            if condition != CLEAN
        ),
        notes=tuple(notes),
        evidence=evidence,
    )


def _require_weights(guard: Guard, families: Sequence[Family]) -> None:
    if not guard.bundle.has(WEIGHTS):
        raise UsageError(
            f"Cannot run {' or '.join(families)}: that takes gradients, and the bundle "
            f"{guard.manifest.name} has no {WEIGHTS} to rebuild its network from. It supports "
            "natural, corruption, and the gradient-free attack of strong."
        )


def _draw_ood(
    ood: Sequence[Folder] | Mapping[str, Folder], id_folder: Path, effort: Effort
) -> list[ImageSet]:
    if not ood or isinstance(ood, str | os.PathLike):
        raise UsageError("Give a list of one or more OOD folders.")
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
    if set(apart) == set(names):
        raise UsageError("At least one OOD set must be left in the mean.")
    return tuple(name for name in names if name not in apart)
