"""Where training photos come from: folders, and torchvision's sets by name."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from oodguard.errors import UsageError
from oodguard.folders import find_images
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


def list_outliers(sources: Sequence[Path], skip: Path | None, cache: Path) -> list[Path]:
    """The images at any depth of each source, but for those in folders that `skip` lists."""
    skipped = set() if skip is None else _read_names(skip)
    paths: list[Path] = []
    for source in sources:
        # A named set's test split is left for evaluation.
        root = locate(source, cache) / "train" if is_named(source) else source
        depth = len(root.parts)
        found = [path for path in find_images(root) if skipped.isdisjoint(path.parts[depth:-1])]
        if not found:
            raise UsageError(f"There are no outlier images in {source}.")
        paths += found
    return paths


def _read_names(file: Path) -> set[str]:
    try:
        lines = file.read_text(encoding="utf-8").splitlines()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"The list of folders to skip cannot be read: {error}") from error
    return {line.partition("#")[0].strip() for line in lines}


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
