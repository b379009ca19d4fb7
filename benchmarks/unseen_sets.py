"""The fixed photo lists, class splits and features of the unseen-class benchmarks."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from oodguard.folders import find_images
from oodguard.images import decode
from oodguard_training.detectors.auto import Auto
from oodguard_training.fitting.options import FitOptions, PresetName
from oodguard_training.networks.sources import Backbone
from oodguard_training.networks.trunk import Extractor

UNSEEN_SHARE = 0.3
FAR_PHOTOS = 75


@dataclass(frozen=True)
class PhotoSet:
    """`train` and `test` map each class to its photos."""

    name: str
    train: dict[str, list[Path]]
    test: dict[str, list[Path]]

    def seen_classes(self, split: int) -> list[str]:
        classes = sorted(self.train)
        unseen = random.Random(split).sample(classes, round(UNSEEN_SHARE * len(classes)))
        return [name for name in classes if name not in unseen]


def draw(name: str, folder: Path, classes: int, train: int, test: int) -> PhotoSet:
    """Draw `train` and `test` photos from each of `classes` random class folders."""
    generator = random.Random(0)
    folders = generator.sample(sorted(path for path in folder.iterdir() if path.is_dir()), classes)
    drawn = {path.name: generator.sample(find_images(path), train + test) for path in folders}
    return PhotoSet(
        name,
        {label: photos[:train] for label, photos in drawn.items()},
        {label: photos[train:] for label, photos in drawn.items()},
    )


def cifar_subset(cifar100: Path) -> PhotoSet:
    return draw("CIFAR-100", cifar100, classes=20, train=45, test=20)


def photo_sets(clothing: Path, cifar100: Path, flowers: Path) -> list[PhotoSet]:
    return [
        draw("clothing", clothing, classes=10, train=70, test=40),
        cifar_subset(cifar100),
        draw("flowers", flowers, classes=5, train=70, test=70),
    ]


def far_photos(folders: list[Path]) -> list[Path]:
    generator = random.Random(0)
    return [p for folder in folders for p in generator.sample(find_images(folder), FAR_PHOTOS)]


class FeatureCache:
    """A preset's features, as `fit` extracts them, kept on disk between runs."""

    def __init__(self, preset: PresetName, folder: Path) -> None:
        self._preset, self._file = preset, folder / f"{preset}.pt"
        folder.mkdir(parents=True, exist_ok=True)
        self._stored = torch.load(self._file) if self._file.exists() else {"rows": {}}

    @property
    def widths(self) -> list[int]:
        return self._stored["widths"]

    def rows(self, paths: list[Path]) -> Tensor:
        if missing := [path for path in paths if str(path) not in self._stored["rows"]]:
            source = Backbone(FitOptions(preset=self._preset))
            trunk = source.trunk(Auto.taps, decode(missing[0], source.spec)[None])
            rows = Extractor(trunk, "auto").photos(missing, f"Features for {self._preset}")
            self._stored["rows"].update(zip(map(str, missing), rows, strict=True))
            self._stored["widths"] = trunk.widths
            torch.save(self._stored, self._file)
        return torch.stack([self._stored["rows"][str(path)] for path in paths])

    def labelled(self, photos: list[list[Path]]) -> tuple[Tensor, Tensor]:
        """Return the rows and labels of one list of photos for each class."""
        labels = torch.tensor([label for label, own in enumerate(photos) for _ in own])
        return self.rows([path for own in photos for path in own]), labels
