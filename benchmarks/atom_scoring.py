"""Scoring and attacking a torch network that is no bundle."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.atom_common import CONDITIONS, OOD_SETS, ood_folders
from oodguard.folders import find_images
from oodguard.images import InputSpec, Pixels, decode
from oodguard_training.attacks.worst_case import AttackTarget
from oodguard_training.data.loading import parallel_map
from oodguard_training.evaluate.config import EvalConfig, Family
from oodguard_training.evaluate.families import Attacker
from oodguard_training.metrics import Scores, paper_threshold
from oodguard_training.tensors import map_images

SCORED_IMAGES, ATTACKED_IMAGES = 1000, 200

Network = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Images:
    """What an `Attacker` reads of a scored set."""

    name: str
    decoded: Pixels
    scores: Scores

    @property
    def paths(self) -> range:
        return range(len(self.scores))

    def caption(self, index: int) -> str:
        return str(index)

    def pixels(self, indices: Iterable[int]) -> Pixels:
        return self.decoded[list(indices)]


def ood_samples(data: Path) -> dict[str, Iterable[Path]]:
    return {
        name: np.random.default_rng(0).permutation(find_images(folder))[:SCORED_IMAGES]
        for name, folder in ood_folders(data).items()
    }


def decoded(sets: Mapping[str, Iterable[Path]], spec: InputSpec) -> dict[str, Pixels]:
    return {
        name: np.stack(list(parallel_map(lambda path: decode(path, spec), paths)))
        for name, paths in sets.items()
    }


def in_batches(network: Network, pixels: Pixels, device: torch.device) -> np.ndarray:
    return map_images(lambda images: network(images.to(device)), pixels).double().cpu().numpy()


def accepted_by(
    score: Network,
    device: torch.device,
    sets: Mapping[str, Pixels],
    families: Iterable[Family],
    radii: tuple[int, ...] = (2, 8),
) -> dict[str, dict[str, float]]:
    """OOD accepted at 5% of the set `test` rejected, in percent, for the mean and each set."""
    threshold, rows = paper_threshold(in_batches(score, sets["test"], device)), {}
    side = sets["test"].shape[1]
    target = AttackTarget(lambda x: score(x).double(), score, device, ATTACKED_IMAGES, side)
    effort = EvalConfig(attack_limit=ATTACKED_IMAGES, radii=radii)
    attacker = Attacker(target, (threshold, threshold), effort)
    for name in OOD_SETS:
        images = Images(name, sets[name], in_batches(score, sets[name], device))
        found = {("natural", None): images.scores}
        for condition, outcome in attacker.get_accepted(images, families).items():
            radius = condition.radius if condition.family is Family.STRONG else None
            found[condition.family, radius] = outcome.scores
        rows[name] = {
            title: 100 * float(np.mean(found[key] < threshold))
            for title, key in CONDITIONS.items()
            if key in found
        }
    mean = {title: float(np.mean([row[title] for row in rows.values()])) for title in rows[name]}
    return {"Mean": mean, **rows}
