"""The fixed photo lists, class splits and features of the unseen-class benchmarks."""

import random
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from oodguard.folders import find_images
from oodguard.images import InputSpec
from oodguard_training.data.photos import Photo, read_photo
from oodguard_training.data.sources import Entry
from oodguard_training.data.splits import hold_out
from oodguard_training.fitting.backbones import Backbone
from oodguard_training.fitting.config import FitConfig, PresetName
from oodguard_training.fitting.run import fastest_runner
from oodguard_training.progress import Stopwatch

UNSEEN_SHARE = 0.3
FAR_PHOTOS = 75


@dataclass(frozen=True)
class PhotoSet:
    """`train` and `test` map each class to its photos."""

    name: str
    train: dict[str, list[Path]]
    test: dict[str, list[Path]]
    has_objects: bool = False
    """Each subfolder holds the views of one object."""

    def seen_classes(self, split: int) -> list[str]:
        classes = sorted(self.train)
        unseen = random.Random(split).sample(classes, round(UNSEEN_SHARE * len(classes)))
        return [name for name in classes if name not in unseen]

    def first(self, classes: int, train: int, test: int) -> PhotoSet:
        names = list(self.train)[:classes]
        return replace(
            self,
            train={name: self.train[name][:train] for name in names},
            test={name: self.test[name][:test] for name in names},
        )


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


def eth80_subset(eth80: Path, train: int = 6, views: int = 6) -> PhotoSet:
    """`train` objects of each class are for training, and its others for testing."""
    generator, drawn = random.Random(0), {}
    for folder in sorted(path for path in eth80.iterdir() if path.name.isdigit()):
        objects = sorted(path for path in folder.iterdir() if path.is_dir())
        generator.shuffle(objects)
        drawn[folder.name] = [
            view for each in objects for view in generator.sample(sorted(each.glob("*.png")), views)
        ]
    return PhotoSet(
        "ETH-80",
        {label: photos[: train * views] for label, photos in drawn.items()},
        {label: photos[train * views :] for label, photos in drawn.items()},
        has_objects=True,
    )


def photo_sets(
    clothing: Path, cifar100: Path, flowers: Path, eth80: Path, *, small: bool = False
) -> list[PhotoSet]:
    clothes = draw("clothing", clothing, classes=10, train=70, test=40)
    cifar = cifar_subset(cifar100)
    blooms = draw("flowers", flowers, classes=5, train=70, test=70)
    if not small:
        return [clothes, cifar, blooms, eth80_subset(eth80)]
    return [
        clothes.first(classes=10, train=30, test=20),
        cifar.first(classes=10, train=25, test=15),
        blooms.first(classes=5, train=30, test=30),
        eth80_subset(eth80, views=4),
    ]


def far_photos(folders: list[Path]) -> list[Path]:
    generator = random.Random(0)
    return [p for folder in folders for p in generator.sample(find_images(folder), FAR_PHOTOS)]


class Features:
    """A preset's features, behind the shortcuts that `fit` takes for the set, and in its cache."""

    def __init__(self, preset: PresetName, photos: PhotoSet) -> None:
        source = Backbone(FitConfig(preset=preset))
        self._spec = source.spec
        train = hold_out(self._photos(list(photos.train.values())), 0, seed=0)[0]
        self._runner = fastest_runner(source, train, Stopwatch())
        self.widths, self.shortcuts = (
            self._runner.extractor.widths,
            self._runner.extractor.shortcuts,
        )

    def labelled(self, paths: list[list[Path]]) -> tuple[Tensor, Tensor]:
        """Return the rows and labels of one list of photos for each class."""
        photos = self._photos(paths)
        return self._runner.photos(photos, "Features"), torch.tensor([p.label for p in photos])

    def _photos(self, paths: list[list[Path]]) -> list[Photo]:
        return [
            replace(_read(path, self._spec), label=label)
            for label, own in enumerate(paths)
            for path in own
        ]


@cache
def _read(path: Path, spec: InputSpec) -> Photo:
    return replace(read_photo(Entry(path, "train", ""), spec), pixels=None)
