"""The family `adversarial`: can examples that fool the classifier be told from clean photos?

As in Lee et al. (2018), each test photo gives a clean, a noisy and an adversarial image, and the
triple counts if only the last is misclassified. The detectors `lid` and `mahalanobis-ensemble` are
tuned on one half of the photos and tested on the other, both ways round. `known` tunes on the
attack under test, and `unknown` on FGSM. The images stay in floating point, and all runs in torch.

LID's k is tuned too. Mahalanobis takes no gradient step, which costs some 20 passes an image and
gains nothing on the paper's attacks (`benchmarks.lee_ablation`).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from oodguard.errors import UsageError
from oodguard.images import InputSpec, decode
from oodguard_training.attacks.classifier import attacks_by_name
from oodguard_training.detectors.lid import LocalIntrinsicDimensionality
from oodguard_training.detectors.mahalanobis_ensemble import MahalanobisEnsemble
from oodguard_training.detectors.tuning import LayerRegression
from oodguard_training.evaluate.config import EvalConfig
from oodguard_training.evaluate.results import AttackRow
from oodguard_training.evaluate.sets import ImageSet
from oodguard_training.guards.base import TorchGuard
from oodguard_training.metrics import auroc
from oodguard_training.progress import track
from oodguard_training.tensors import TORCH_BATCH, to_images

FEWEST_TRIPLES_A_HALF = 3
REFERENCE_PHOTOS = 2000
DETECTORS = {"lid": LocalIntrinsicDimensionality, "mahalanobis": MahalanobisEnsemble}

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _Triples:
    """Scores [3, triples, ...] of the clean, noisy and adversarial images, by detector."""

    photos: Tensor
    scores: dict[str, Tensor]

    def half(self, detector: str, parity: int) -> Tensor:
        return self.scores[detector][:, self.photos % 2 == parity]

    @property
    def enough(self) -> bool:
        return int((self.photos % 2).bincount(minlength=2).min()) >= FEWEST_TRIPLES_A_HALF


@torch.no_grad()
def adversarial(
    guard: TorchGuard,
    spec: InputSpec,
    classes: Sequence[str],
    inside: ImageSet,
    reference: ImageSet | None,
    effort: EvalConfig,
    device: torch.device,
) -> tuple[AttackRow, ...]:
    """The detectors are fitted on `reference`, or without it on other photos of `inside`."""
    attacked = _labelled(inside, classes)
    count = min(effort.attack_limit, len(attacked) if reference else len(attacked) // 2)
    references = (_labelled(reference, classes) if reference else attacked[count:])[
        :REFERENCE_PHOTOS
    ]
    stages = guard.stages(spec)
    guard.to(device)

    def batches(photos: Sequence[tuple[Path, int]], description: str) -> Iterator[Batch]:
        starts = range(0, len(photos), TORCH_BATCH)
        for start in track(starts, f"{description}, in batches", len(starts)):
            paths, labels = zip(*photos[start : start + TORCH_BATCH], strict=True)
            pixels = torch.from_numpy(np.stack([decode(path, spec) for path in paths]))
            yield to_images(pixels).to(device), torch.tensor(labels, device=device)

    def layers_of(images: Tensor) -> list[Tensor]:
        return [layer.cpu() for layer in stages.read(images)]

    read = [layers_of(images) for images, _ in batches(references, "Reference features")]
    layers = [torch.cat(parts) for parts in zip(*read, strict=True)]
    labels = torch.tensor([label for _, label in references]).unique(return_inverse=True)[1]
    detectors = {name: kind(len(layers)) for name, kind in DETECTORS.items()}
    for detector in detectors.values():
        detector.fit_layers(layers, labels)

    def scores(images: Tensor) -> dict[str, Tensor]:
        seen = layers_of(images)
        by_layer = {name: detector.candidate_scores(seen) for name, detector in detectors.items()}
        return by_layer | {"bundle": guard(images)[1].cpu()}

    torch.manual_seed(effort.seed)
    triples = {
        name: _collect(
            partial(attack, guard.logits), guard.logits, scores, batches(attacked[:count], name)
        )
        for name, attack in attacks_by_name(cw_steps=2 * effort.steps).items()
    }
    return tuple(
        AttackRow(name, len(own.photos), _areas(own, triples["FGSM"]), stages.names)
        for name, own in triples.items()
    )


def noisy_copies(images: Tensor, attacked: Tensor) -> Tensor:
    """Gaussian noise as large as the attack, so that a detector must see more than a change."""
    size = (attacked - images).square().mean((1, 2, 3), keepdim=True).sqrt()
    return (images + size * torch.randn_like(images)).clamp(0, 1)


def tuned_scores(tuning: Tensor, tested: Tensor) -> Tensor:
    """Join the layers of `tested` by the setting and regression that do best on `tuning`.

    Both are [3, triples, settings, layers], the adversarial images last. Returns [3, triples].
    """

    def joined(known: Tensor, others: Tensor) -> Tensor:
        is_adversarial = (torch.arange(3) == 2).repeat_interleave(known.shape[1])
        regression = LayerRegression().fit(known.flatten(0, 1), is_adversarial)
        return regression.forward(others.flatten(0, 1)).view(3, -1)

    def trial(setting: int) -> float:
        # As in the paper, one half fits the regression and the other chooses.
        return _area(joined(tuning[:, ::2, setting], tuning[:, 1::2, setting]))

    best = max(range(tuning.shape[2]), key=trial) if tuning.shape[2] > 1 else 0
    return joined(tuning[:, :, best], tested[:, :, best])


def _labelled(images: ImageSet, classes: Sequence[str]) -> list[tuple[Path, int]]:
    photos = [(p, classes.index(name)) for p in images.paths if (name := images.class_of(p))]
    if len(photos) < 4 * FEWEST_TRIPLES_A_HALF or len(classes) < 2:
        raise UsageError(
            f"adversarial needs two classes, and 12 or more photos in {images.folder}/CLASS/."
        )
    return photos


def _collect(
    attack: Callable[[Tensor, Tensor], Tensor],
    classify: Callable[[Tensor], Tensor],
    scores: Callable[[Tensor], dict[str, Tensor]],
    batches: Iterable[Batch],
) -> _Triples:
    counted, measured = [], []
    for images, labels in batches:
        attacked = attack(images, labels)
        triple = (images, noisy_copies(images, attacked), attacked)
        clean, noisy, resisted = (classify(each).argmax(1) == labels for each in triple)
        counted.append((clean & noisy & ~resisted).cpu())
        measured.append([scores(each) for each in triple])
    kept = torch.cat(counted)
    stacked = {
        name: torch.cat([torch.stack([one[name] for one in triple]) for triple in measured], dim=1)
        for name in measured[0][0]
    }
    return _Triples(kept.nonzero()[:, 0], {name: all_[:, kept] for name, all_ in stacked.items()})


def _areas(tested: _Triples, fgsm_triples: _Triples) -> dict[str, float | None]:
    def crossed(name: str, tuned_on: _Triples) -> float | None:
        if not (tested.enough and tuned_on.enough):
            return None
        total = 0.0
        for parity in (0, 1):
            joined = tuned_scores(tuned_on.half(name, 1 - parity), tested.half(name, parity))
            total += _area(joined) / 2
        return total

    areas = {
        f"{name}_{setting}": crossed(name, tuned_on)
        for name in DETECTORS
        for setting, tuned_on in (("known", tested), ("unknown", fgsm_triples))
    }
    return areas | {"bundle": _area(tested.scores["bundle"]) if tested.enough else None}


def _area(scores: Tensor) -> float:
    return auroc(scores[:2], scores[2])
