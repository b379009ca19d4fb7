"""The family `adversarial`: can examples that fool the classifier be told from clean photos?

As in Lee et al. (2018), each test photo gives a clean, a noisy and an adversarial image, and the
triple counts if only the last is misclassified. A regression on per-layer scores is fitted on one
half of the photos and tested on the other, both ways round. `known` fits it on the attack that it
is tested on, and `unknown` on FGSM. The images stay in floating point, and all runs in torch.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from oodguard.errors import UsageError
from oodguard.images import InputSpec
from oodguard.options import Device
from oodguard_training.attacks.classifier import bim, carlini_wagner, deepfool, fgsm
from oodguard_training.detectors.gaussians import Gaussians
from oodguard_training.detectors.layer_ensemble import layer_scores
from oodguard_training.detectors.lid import BANK_SIZE, LayerDimensionality
from oodguard_training.detectors.mahalanobis import NearestMean
from oodguard_training.detectors.summary import balanced_sample
from oodguard_training.detectors.tuning import LayerRegression
from oodguard_training.evaluation.effort import Effort
from oodguard_training.evaluation.sets import ImageSet, check_classes
from oodguard_training.evaluation.tables import Table
from oodguard_training.fitting.guard import FeatureGuard
from oodguard_training.loading import pixel_batches
from oodguard_training.metrics import auroc
from oodguard_training.networks.preprocessing import Normalisation
from oodguard_training.networks.tapped import tap
from oodguard_training.tensors import to_images, torch_device

FEWEST_TRIPLES_A_HALF = 3
REFERENCE_PHOTOS = 2000
MEASURES = ("lid", "mahalanobis")

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class AttackRow:
    """`auroc` is keyed by `lid` or `mahalanobis` with `_known` or `_unknown`, and by `bundle`."""

    attack: str
    triples: int
    auroc: dict[str, float | None]


@dataclass(frozen=True)
class _Triples:
    """Scores [3, triples, ...] of the clean, noisy and adversarial images, by measure."""

    photos: Tensor
    scores: dict[str, Tensor]

    def half(self, measure: str, parity: int) -> Batch:
        scores = self.scores[measure][:, self.photos % 2 == parity]
        is_adversarial = (torch.arange(3) == 2).repeat_interleave(scores.shape[1])
        return scores.flatten(0, 1), is_adversarial

    @property
    def enough(self) -> bool:
        return int((self.photos % 2).bincount(minlength=2).min()) >= FEWEST_TRIPLES_A_HALF


class _Classifier(nn.Module):
    def __init__(self, guard: nn.Module) -> None:
        super().__init__()
        self.guard = guard

    def forward(self, images: Tensor) -> Tensor:
        guard = self.guard
        logits: Tensor = (
            guard.see(images).logits if isinstance(guard, FeatureGuard) else guard(images)[0]
        )
        return logits


def evaluate_adversarial(
    guard: nn.Module,
    spec: InputSpec,
    classes: Sequence[str],
    id_folder: Path,
    reference: Path | None,
    effort: Effort,
    device: Device = "auto",
) -> list[AttackRow]:
    """Attack `effort.attack_limit` photos of `id_folder`, through a torch guard.

    The detectors are fitted on `reference`, or without it on other photos of `id_folder`.
    """
    attacked = _labelled(id_folder, classes, effort)
    count = min(effort.attack_limit, len(attacked) if reference else len(attacked) // 2)
    references = _labelled(reference, classes, effort) if reference else attacked[count:]
    layers_of, processor = _layer_reader(guard, spec), torch_device(device)
    guard.to(processor)

    def batches(photos: Sequence[tuple[Path, int]], description: str) -> Iterable[Batch]:
        paths, labels = zip(*photos, strict=True)
        pixels = pixel_batches(paths, spec, description)
        for batch, own in zip(pixels, torch.tensor(labels).split(16), strict=True):
            yield to_images(torch.from_numpy(batch)).to(processor), own.to(processor)

    measure = _fit_measures(layers_of, batches(references[:REFERENCE_PHOTOS], "Reference features"))

    def scores(images: Tensor) -> dict[str, Tensor]:
        return measure(images) | {"bundle": guard(images)[1].cpu()}

    cw = partial(carlini_wagner, steps=2 * effort.steps)
    torch.manual_seed(effort.seed)
    triples = {
        name: _collect(
            partial(attack, _Classifier(guard)),
            _Classifier(guard),
            scores,
            batches(attacked[:count], name),
        )
        for name, attack in (("FGSM", fgsm), ("BIM", bim), ("DeepFool", deepfool), ("CW", cw))
    }
    return [_row(name, own, triples["FGSM"]) for name, own in triples.items()]


def adversarial_table(rows: Sequence[AttackRow]) -> Table:
    def cell(value: float | None) -> str:
        return "too few" if value is None else f"{100 * value:.1f}"

    header = ["Attack", "Triples", "LID, known", "LID, unknown"]
    header += ["Mahalanobis, known", "Mahalanobis, unknown", "Bundle's score"]
    title = (
        "Adversarial examples told from clean and noisy photos, AUROC %; unknown is tuned on FGSM"
    )
    return Table(
        title, header, [[r.attack, str(r.triples), *map(cell, r.auroc.values())] for r in rows]
    )


def _labelled(folder: Path, classes: Sequence[str], effort: Effort) -> list[tuple[Path, int]]:
    images = ImageSet.draw(folder.name, folder, effort)
    check_classes(images, classes)
    photos = [(p, classes.index(name)) for p in images.paths if (name := images.class_of(p))]
    if len(photos) < 4 * FEWEST_TRIPLES_A_HALF or len(classes) < 2:
        raise UsageError(
            f"adversarial needs two classes, and 12 or more photos in {folder}/CLASS/."
        )
    return photos


def _layer_reader(guard: nn.Module, spec: InputSpec) -> Callable[[Tensor], list[Tensor]]:
    if isinstance(guard, FeatureGuard):
        own = guard.network
        has_logits = guard.judge.head is None or own.last is not None
        network = own
        if own.taps != "stages":
            network = tap(own.model, own.normalise.rule, spec, "stages", is_classifier=has_logits)
    else:
        has_logits = True
        network = tap(_Classifier(guard), Normalisation(), spec, "stages", is_classifier=False)

    def read(images: Tensor) -> list[Tensor]:
        parts = network.to(images.device).parts(images)
        return [part.cpu() for part in (parts[:-1] if has_logits else parts)]

    return read


@torch.no_grad()
def _fit_measures(
    layers_of: Callable[[Tensor], list[Tensor]], batches: Iterable[Batch]
) -> Callable[[Tensor], dict[str, Tensor]]:
    read = [(*layers_of(images), labels.cpu()) for images, labels in batches]
    *layers, labels = (torch.cat(parts) for parts in zip(*read, strict=True))
    labels = labels.unique(return_inverse=True)[1]
    bank = balanced_sample(labels, BANK_SIZE)
    by_measure: dict[str, list[nn.Module]] = {
        "lid": [LayerDimensionality().fit(layer[bank]) for layer in layers],
        "mahalanobis": [NearestMean().fit_shrunk(Gaussians.of(layer, labels)) for layer in layers],
    }

    def measure(images: Tensor) -> dict[str, Tensor]:
        seen = layers_of(images)
        return {name: layer_scores(each, seen) for name, each in by_measure.items()}

    return measure


@torch.no_grad()
def _collect(
    attack: Callable[[Tensor, Tensor], Tensor],
    classify: Callable[[Tensor], Tensor],
    scores: Callable[[Tensor], dict[str, Tensor]],
    batches: Iterable[Batch],
) -> _Triples:
    counted, measured = [], []
    for images, labels in batches:
        adversarial = attack(images, labels)
        # Noise as large as the attack, so that a detector must see more than a change.
        size = (adversarial - images).square().mean((1, 2, 3), keepdim=True).sqrt()
        triple = (images, (images + size * torch.randn_like(images)).clamp(0, 1), adversarial)
        clean, noisy, fooled = (classify(each).argmax(1) == labels for each in triple)
        counted.append((clean & noisy & ~fooled).cpu())
        measured.append([scores(each) for each in triple])
    kept = torch.cat(counted)
    stacked = {
        name: torch.cat([torch.stack([one[name] for one in triple]) for triple in measured], dim=1)
        for name in (*MEASURES, "bundle")
    }
    return _Triples(kept.nonzero()[:, 0], {name: all_[:, kept] for name, all_ in stacked.items()})


def _row(attack: str, tested: _Triples, fgsm_triples: _Triples) -> AttackRow:
    def crossed(measure: str, fitted_on: _Triples) -> float | None:
        if not (tested.enough and fitted_on.enough):
            return None
        total = 0.0
        for parity in (0, 1):
            regression = LayerRegression().fit(*fitted_on.half(measure, 1 - parity))
            scores, is_adversarial = tested.half(measure, parity)
            joined = regression(scores)
            total += auroc(joined[~is_adversarial], joined[is_adversarial]) / 2
        return total

    figures = {
        f"{measure}_{setting}": crossed(measure, fitted_on)
        for measure in MEASURES
        for setting, fitted_on in (("known", tested), ("unknown", fgsm_triples))
    }
    own = tested.scores["bundle"]
    figures["bundle"] = auroc(own[:2].flatten(), own[2]) if tested.enough else None
    return AttackRow(attack, len(tested.photos), figures)
