"""torchvision's data sets, by name, as folders of images."""

import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from oodguard.atomic import replacing
from oodguard.errors import UsageError
from oodguard_training.data.feature_cache import make_cache
from oodguard_training.progress import say, track

NAMED_SETS = ("cifar10", "cifar100", "svhn")


def is_named(source: Path) -> bool:
    """A folder that exists wins over a set of the same name."""
    return str(source) in NAMED_SETS and not source.exists()


def locate(source: Path, cache: Path) -> Path:
    """The folder itself; or a named set, downloaded once and laid out as `split/class/n.png`."""
    if not is_named(source):
        return source
    folder = cache / source
    make_cache(cache)
    with FileLock(cache / f"{source}.lock"):
        if not folder.exists():
            with replacing(folder) as draft:
                for split in ("train", "test"):
                    _write_split(_download(str(source), split, draft / ".download"), draft / split)
                shutil.rmtree(draft / ".download", ignore_errors=True)
    say(f"{source} is in {folder}")
    return folder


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
