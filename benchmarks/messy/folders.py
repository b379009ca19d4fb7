"""Messy folders, made from public photo sets."""

import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from oodguard.folders import find_images

Labelled = list[tuple[str, Path]]
"""Each photo with the folder that it goes in."""

JUNK_SHARE = WRONG_LABEL_SHARE = 0.04


@dataclass(frozen=True)
class Sets:
    clothing: Path
    flowers: Path
    eth80: Path
    far: list[Path]


def draw(folder: Path, count: int, generator: random.Random) -> Labelled:
    return [(path.parent.name, path) for path in generator.sample(find_images(folder), count)]


def linked(root: Path, photos: Labelled) -> Path:
    for number, (folder, path) in enumerate(photos):
        (root / folder).mkdir(parents=True, exist_ok=True)
        (root / folder / f"{number}{path.suffix}").symlink_to(path.resolve())
    return root


def bursts(root: Path, photos: Labelled, generator: random.Random) -> Path:
    """Three 96% crops of each photo."""
    for number, (folder, path) in enumerate(photos):
        (root / folder).mkdir(parents=True, exist_ok=True)
        image = Image.open(path).convert("RGB")
        for shot in range(3):
            left, top = (generator.uniform(0, 0.04) * side for side in image.size)
            box = (left, top, left + 0.96 * image.width, top + 0.96 * image.height)
            image.crop(box).save(root / folder / f"{number}-{shot}.jpg", quality=90)
    return root


def stained(root: Path, photos: list[Path], generator: random.Random) -> Path:
    """Each photo in `ok`, and again with a spot in `stained`."""
    for name in ("ok", "stained"):
        (root / name).mkdir(parents=True)
    for number, path in enumerate(photos):
        image = Image.open(path).convert("RGB")
        image.save(root / "ok" / f"{number}.jpg", quality=90)
        x, y = (generator.uniform(0.4, 0.6) * side for side in image.size)
        ImageDraw.Draw(image).circle((x, y), 0.04 * min(image.size), fill=(90, 55, 20))
        image.save(root / "stained" / f"{number}.jpg", quality=90)
    return root


def objects(eth80: Path, generator: random.Random) -> tuple[Labelled, list[Path]]:
    """Every other view of 7 objects a class, each in a subfolder; and views of the other 3."""
    train, fresh = [], []
    for category in sorted(path for path in eth80.iterdir() if path.name.isdigit()):
        for rank, item in enumerate(generator.sample(sorted(category.glob("[0-9]*")), 10)):
            views = sorted(item.glob("*.png"))
            if rank < 7:
                train += [(f"{category.name}/{item.name}", view) for view in views[::2]]
            else:
                fresh += views[::4]
    return train, fresh


def with_junk(photos: Labelled, junk: list[Path], generator: random.Random) -> Labelled:
    classes = sorted({name for name, _ in photos})
    return photos + [(generator.choice(classes), path) for path in junk]


def with_wrong_labels(photos: Labelled, generator: random.Random) -> Labelled:
    classes, count = {name for name, _ in photos}, round(WRONG_LABEL_SHARE * len(photos))
    wrong = [(generator.choice(sorted(classes - {name})), path) for name, path in photos[:count]]
    return wrong + photos[count:]
