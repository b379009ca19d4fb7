"""The slow half of `lee_ablation`: attacked images, features and stepped scores, kept on disk."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.papers import LAYERS, load_network, sample
from oodguard.atomic import replacing
from oodguard_training.attacks.classifier import attacks_by_name
from oodguard_training.detectors.base import descent_direction
from oodguard_training.detectors.gaussians import Gaussians
from oodguard_training.detectors.mahalanobis_ensemble import MahalanobisEnsemble
from oodguard_training.detectors.mahalanobis_preprocessed import STEPS
from oodguard_training.evaluate.adversarial import REFERENCE_PHOTOS, noisy_copies
from oodguard_training.tensors import to_images

MOST_PHOTOS, MOST_REFERENCE_PHOTOS = 1000, 5000
# A file holds this many images, so that a run can be interrupted, or extended to more photos.
CHUNK = 10
# Lee et al.'s noise for this network, converted from standard deviations of a pixel (0.25).
LEE_NOISE = {"DeepFool": 0.026 * 0.25, "CW": 0.015 * 0.25}


class Measurements:
    """A set of images is named `train`, `clean`, ATTACK, `noise/ATTACK` or `lee-noise/ATTACK`."""

    def __init__(self, checkpoint: Path, cifar10: Path, cache: Path) -> None:
        self.network, self.cache = load_network(checkpoint), cache
        self.classes = sorted(folder.name for folder in (cifar10 / "train").iterdir())
        self.train, self.train_labels = self._draw(cifar10 / "train", MOST_REFERENCE_PHOTOS)
        self.clean, self.labels = self._draw(cifar10 / "test", MOST_PHOTOS)

    def images(self, name: str, part: slice) -> Tensor:
        if name in ("train", "clean"):
            return getattr(self, name)[part]
        clean, (noise, _, attack) = self.clean[part], name.rpartition("/")

        def attack_chunk(chunk: slice) -> Tensor:
            return attacks_by_name()[attack](self._logits, self.clean[chunk], self.labels[chunk])

        attacked = self._cached(f"images/{attack}", part, attack_chunk)
        torch.manual_seed(part.start)
        if noise == "lee-noise":
            size = LEE_NOISE[attack.split(",")[0]]
            return (clean + size * torch.randn_like(clean)).clamp(0, 1)
        return noisy_copies(clean, attacked) if noise else attacked

    def features(self, name: str, count: int) -> list[Tensor]:
        """Each layer's pooled features, and then the logits."""
        rows = self._cached(
            f"features/{name}", slice(0, count), lambda part: self.network(self.images(name, part))
        )
        return list(rows.split(self._widths, dim=1))

    def stepped(self, name: str, count: int) -> Tensor:
        """Mahalanobis scores [images, steps, layers] after each of `mahalanobis-full`'s steps."""

        def scores(part: slice) -> Tensor:
            images, by_layer = self.images(name, part), []
            for layer in range(len(LAYERS) + 1):
                distance = partial(self._distance, layer)
                direction = descent_direction(distance, images)
                by_layer.append(torch.stack([distance(images + s * direction) for s in STEPS[1:]]))
            return torch.stack(by_layer).permute(2, 1, 0)

        unmoved = self.mahalanobis.layer_scores(self.features(name, count)[:-1])
        moved = self._cached(f"stepped/{name}", slice(0, count), scores)
        return torch.cat([unmoved[:, None], moved], dim=1)

    @cached_property
    def reference(self) -> list[Tensor]:
        return self.features("train", REFERENCE_PHOTOS)[:-1]

    @cached_property
    def mahalanobis(self) -> MahalanobisEnsemble:
        detector = MahalanobisEnsemble(len(self.reference))
        detector.fit_layers(self.reference, self.train_labels[:REFERENCE_PHOTOS])
        return detector

    def unshrunk(self, count: int) -> MahalanobisEnsemble:
        """With the paper's empirical covariances, of `count` reference photos."""
        layers = self.features("train", count)[:-1]
        detector = MahalanobisEnsemble(len(layers))
        for distance, layer in zip(detector.by_layer, layers, strict=True):
            gaussians = Gaussians.of(layer, self.train_labels[:count])
            distance.fit(gaussians.means, gaussians.covariance)
        return detector

    @cached_property
    def _widths(self) -> list[int]:
        return [part.shape[1] for part in self.network.parts(self.clean[:1])]

    def _logits(self, images: Tensor) -> Tensor:
        return self.network.model(self.network.normalise(images))

    def _distance(self, layer: int, images: Tensor) -> Tensor:
        """Runs the network only as far as the layer, which halves the time of `stepped`."""
        ends = [int(name.removeprefix("0.")) + 1 for name in LAYERS] + [-1]
        points = self.network.normalise(images).contiguous(memory_format=torch.channels_last)
        maps = self.network.model[0][: ends[layer]](points)
        return self.mahalanobis.by_layer[layer](maps.mean((2, 3)))

    def _draw(self, folder: Path, count: int) -> tuple[Tensor, Tensor]:
        pixels, names = sample(folder, count)
        labels = torch.tensor([self.classes.index(name) for name in names])
        return to_images(torch.from_numpy(pixels)), labels

    def _cached(self, name: str, part: slice, compute: Callable[[slice], Tensor]) -> Tensor:
        """`part` starts at a multiple of CHUNK."""
        chunks = []
        for start in range(part.start, part.stop, CHUNK):
            file = self.cache / name / f"{start}.pt"
            if not file.exists():
                with replacing(file) as draft:
                    torch.save(compute(slice(start, start + CHUNK)), draft)
            chunks.append(torch.load(file, weights_only=True))
        return torch.cat(chunks)[: part.stop - part.start]
