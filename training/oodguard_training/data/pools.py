"""Pools of outliers: photos of none of the user's classes."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from oodguard.class_folders import class_name
from oodguard.errors import UsageError, listing
from oodguard.images import InputSpec
from oodguard.sources import list_photos
from oodguard.text import read_text
from oodguard_training.data.dataset import Dataset
from oodguard_training.data.named_sets import is_named, locate
from oodguard_training.data.photos import Photo, copy_numbers, read_photos
from oodguard_training.data.sources import Entry
from oodguard_training.progress import say

REFERENCE_SHARE, FEWEST_REFERENCES, MOST_REFERENCES = 0.2, 5, 500


@dataclass(frozen=True)
class Pool:
    """The images in the outlier sources: true outliers, and photos of the user's own classes."""

    outliers: list[Path]
    adopted: list[Entry]


@dataclass(frozen=True)
class Outliers:
    """`reference` shows what γ lets in. It is kept out of `fitted`, unless the pool is tiny."""

    fitted: list[Photo]
    reference: list[Photo]


def list_pool(
    sources: Sequence[Path],
    skip: Path | None,
    adopt: Path | None,
    cache: Path,
    own: Path | None = None,
) -> Pool:
    """Sort the images at any depth of each source by the folders or labels in the two lists.

    `own` holds the training photos.
    """
    skipped = {_folded(line): line for line in _read_lines(skip)}
    class_of = _read_adoptions(adopt)
    pool, met = Pool([], []), set()
    for source in sources:
        if own and own.resolve().is_relative_to(source.resolve()):
            raise UsageError(f"The outliers in {source} include the training photos in {own}.")
        # A named set's test split is left for evaluation.
        root = locate(source, cache) / "train" if is_named(source) else source
        before = len(pool.outliers)
        for photo in list_photos(root, labels=bool(skip or adopt)).photos:
            path, names = photo.path, _names(photo.folders) + _names((photo.label,))
            met.update(names)
            if adopted := [name for name in names if name in class_of]:
                pool.adopted.append(Entry(path, "adopted", class_name(class_of[adopted[-1]])))
            elif skipped.keys().isdisjoint(names):
                pool.outliers.append(path)
        if len(pool.outliers) == before:
            raise UsageError(f"There are no outlier images in {source}.")
    # A line that matches nothing may be a misspelling that leaves the user's own class in.
    for file, listed in ((skip, skipped), (adopt, {name: name for name in class_of})):
        if sources and (unmet := sorted(line for name, line in listed.items() if name not in met)):
            raise UsageError(f"{file} names folders that no outliers are in: {listing(unmet)}.")
    return pool


def read_outliers(
    paths: Sequence[Path], spec: InputSpec, dataset: Dataset, fewest: int = 1
) -> Outliers:
    """Read a pool, less any copies of the data's own photos, which γ must not be bent by."""
    if not paths:
        return Outliers([], [])
    read = read_photos([Entry(path, "", "") for path in paths], spec, "Checking outliers")[0]
    own = dataset.train + dataset.calibration + dataset.test
    numbers = copy_numbers(own + read)
    taken = set(numbers[: len(own)])
    photos = [p for p, number in zip(read, numbers[len(own) :], strict=True) if number not in taken]
    if copies := len(read) - len(photos):
        say(f"{copies} outliers are copies of your own photos, and are left out")
    if len(photos) < fewest:
        raise UsageError(
            f"The outliers hold {len(photos)} readable images that are not in the data, and at "
            f"least {fewest} are needed."
        )
    count = min(int(REFERENCE_SHARE * len(photos)), MOST_REFERENCES)
    if count < FEWEST_REFERENCES:
        return Outliers(photos, photos)
    reference = random.Random(0).sample(photos, count)
    held = set(reference)
    return Outliers([photo for photo in photos if photo not in held], reference)


def _folded(folder: str) -> str:
    """One spelling for a folder's path, however a person or a file system wrote it."""
    parts = class_name(folder).replace("\\", "/").casefold().split("/")
    return "/".join(part.strip() for part in parts if part.strip() not in ("", "."))


@lru_cache
def _names(folders: tuple[str, ...]) -> list[str]:
    """All that a list may call these nested folders: each one's name, and each path to it."""
    return [
        _folded("/".join(folders[start:end]))
        for end in range(1, len(folders) + 1)
        for start in range(end)
        if folders[start]
    ]


def _read_adoptions(file: Path | None) -> dict[str, str]:
    class_of: dict[str, str] = {}
    for line in _read_lines(file):
        name, _, folder = (part.strip() for part in line.replace("\\", "/").partition("/"))
        if not (name and folder):
            raise UsageError(f"Each line of {file} must be class/folder, and {line!r} is not.")
        if class_of.setdefault(_folded(folder), name) != name:
            raise UsageError(f"{file} gives the folder {folder!r} to two classes.")
    if file and not class_of:
        raise UsageError(f"{file} lists no folder to adopt.")
    return class_of


def _read_lines(file: Path | None) -> list[str]:
    text = "" if file is None else read_text(file)
    return [name for line in text.splitlines() if (name := line.partition("#")[0].strip())]
