"""Where training photos come from: folders, and torchvision's sets by name."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from oodguard.errors import UsageError, listing
from oodguard.folders import find_images
from oodguard_training.layout import Entry, class_name
from oodguard_training.progress import say, track

NAMED_SETS = ("cifar10", "cifar100", "svhn")


def is_named(source: Path) -> bool:
    """A folder that exists wins over a set of the same name."""
    return str(source) in NAMED_SETS and not source.exists()


def locate(source: Path, cache: Path) -> Path:
    """The folder itself; or a named set, downloaded once and laid out as `split/class/n.png`."""
    if not is_named(source):
        return source
    folder, partial = cache / source, cache / f"{source}.partial"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{source}.lock"):
        if not folder.exists():
            for split in ("train", "test"):
                _write_split(_download(str(source), split, partial / ".download"), partial / split)
            shutil.rmtree(partial / ".download", ignore_errors=True)
            partial.rename(folder)
    say(f"{source} is in {folder}")
    return folder


@dataclass(frozen=True)
class Pool:
    """The images in the outlier sources: true outliers, and photos of the user's own classes."""

    outliers: list[Path]
    adopted: list[Entry]


def read_pool(sources: Sequence[Path], skip: Path | None, adopt: Path | None, cache: Path) -> Pool:
    """Sort the images at any depth of each source by the folders that the two files list."""
    skipped, class_of = set(_read_lines(skip)), _read_adoptions(adopt)
    pool, unmet = Pool([], []), set(class_of)
    for source in sources:
        # A named set's test split is left for evaluation.
        root = locate(source, cache) / "train" if is_named(source) else source
        depth, before = len(root.parts), len(pool.outliers)
        for path in find_images(root):
            folders = path.parts[depth:-1]
            if named := [folder for folder in folders if folder in class_of]:
                pool.adopted.append(Entry(path, "train", class_name(class_of[named[-1]])))
                unmet.difference_update(named)
            elif skipped.isdisjoint(folders):
                pool.outliers.append(path)
        if len(pool.outliers) == before:
            raise UsageError(f"There are no outlier images in {source}.")
    if unmet:
        raise UsageError(
            f"{adopt} names folders that no outliers are in: {listing(sorted(unmet))}."
        )
    return pool


def _read_adoptions(file: Path | None) -> dict[str, str]:
    class_of: dict[str, str] = {}
    for line in _read_lines(file):
        name, _, folder = (part.strip() for part in line.partition("/"))
        if not (name and folder):
            raise UsageError(f"Each line of {file} must be class/folder, and {line!r} is not.")
        if class_of.setdefault(folder, name) != name:
            raise UsageError(f"{file} gives the folder {folder!r} to two classes.")
    if file and not class_of:
        raise UsageError(f"{file} lists no folder to adopt.")
    return class_of


def _read_lines(file: Path | None) -> list[str]:
    try:
        text = "" if file is None else file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"The list of folders {file} cannot be read: {error}") from error
    return [name for line in text.splitlines() if (name := line.partition("#")[0].strip())]


def _download(name: str, split: str, folder: Path) -> Any:
    from torchvision import datasets

    try:
        if name == "svhn":
            return datasets.SVHN(folder, split=split, download=True)
        kind = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
        return kind(folder, train=split == "train", download=True)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{name} cannot be downloaded ({error}); give a folder.") from error


def _write_split(dataset: Any, folder: Path) -> None:
    names = getattr(dataset, "classes", range(10))  # SVHN's labels are its digits.
    for index in track(range(len(dataset)), f"Unpacking {folder.name}", len(dataset)):
        image, label = dataset[index]
        path = folder / str(names[label]) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
