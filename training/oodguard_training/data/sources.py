"""Which photo belongs to which class and split, going by the folders."""

from dataclasses import dataclass
from pathlib import Path

from oodguard.class_folders import class_name
from oodguard.errors import UsageError, listing
from oodguard.folders import find_images

SPLIT_BY_FOLDER = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


Located = list[tuple[Path, tuple[str, ...]]]


@dataclass(frozen=True)
class Entry:
    path: Path
    split: str
    class_name: str
    subfolder: str = ""
    """The folders between the class's and the photo."""
    group: str = ""
    """A name that the source gives to photos that belong together, in any class."""


def read_layout(root: Path) -> tuple[list[Entry], list[Path]]:
    """Return the photos that have a class, and those that lie outside every class folder.

    `root` is `class/image`, `train|val|test/class/image`, or the images of a single class.
    """
    located = [(path, path.relative_to(root).parts[:-1]) for path in find_images(root)]
    if not located:
        raise UsageError(f"There are no images in {root}; it should hold class/image.jpg.")
    wrapper = _split_wrapper([folders for _, folders in located])
    if wrapper is not None:
        return read_layout(root / wrapper)
    has_splits = _has_splits({folders[:2] for _, folders in located if folders})
    if has_splits:
        located = _within_splits(root, located)
    depth = 1 if has_splits else 0
    single_class = all(len(folders) <= depth for _, folders in located)
    entries, strays = [], []
    for path, folders in located:
        if len(folders) < (depth if single_class else depth + 1):
            strays.append(path)
        else:
            split = SPLIT_BY_FOLDER[folders[0].lower()] if has_splits else "train"
            folder = root.resolve().name if single_class else folders[depth]
            entries.append(Entry(path, split, class_name(folder), "/".join(folders[depth + 1 :])))
    return entries, strays


def _within_splits(root: Path, located: Located) -> Located:
    """Take a class's folder beside the splits, as an unzipped export leaves it, for training."""
    beside = {parts[0] for _, parts in located if parts and parts[0].lower() not in SPLIT_BY_FOLDER}
    classes = {class_name(f[1]) for _, f in located if len(f) > 1 and f[0] not in beside}
    if unknown := sorted(name for name in beside if class_name(name) not in classes):
        raise UsageError(
            f"These folders of images in {root} are neither a split nor one of its classes: "
            f"{listing(unknown)}. Move each into train/ to make it a class, or out of {root}."
        )
    return [(path, ("train", *f) if f and f[0] in beside else f) for path, f in located]


def read_held_out(folder: Path, classes: set[str]) -> list[Entry]:
    """Take every image below `folder` as `val`. Those outside a class's folder get no name."""
    paths = find_images(folder)
    if not paths:
        raise UsageError(f"There are no images in {folder}.")
    tops = [class_name(path.relative_to(folder).parts[0]) for path in paths]
    if classes.intersection(tops):
        folders = {top for top, path in zip(tops, paths, strict=True) if path.parent != folder}
        if foreign := sorted(folders - classes):
            raise UsageError(f"{folder} has classes that the data lacks: {listing(foreign)}.")
    return [
        Entry(path, "val", top if top in classes else "", "/".join(folders[top in classes :]))
        for path, top in zip(paths, tops, strict=True)
        for folders in [path.relative_to(folder).parts[:-1]]
    ]


def _split_wrapper(folders: list[tuple[str, ...]]) -> str | None:
    """Find the lone folder that unpacking an archive leaves around `train/class/`."""
    tops = {parts[0] for parts in folders if parts}
    if len(tops) != 1 or next(iter(tops)).lower() in SPLIT_BY_FOLDER:
        return None
    wraps = any(len(parts) > 2 and parts[1].lower() in SPLIT_BY_FOLDER for parts in folders)
    return tops.pop() if wraps else None


def _has_splits(prefixes: set[tuple[str, ...]]) -> bool:
    """Tell split folders from classes: `train` may well be a class, beside `bus` and `car`."""
    tops = {parts[0] for parts in prefixes}
    splits = {top for top in tops if top.lower() in SPLIT_BY_FOLDER}
    if not any(SPLIT_BY_FOLDER[top.lower()] == "train" for top in splits):
        if any(len(parts) == 2 and parts[0] in splits for parts in prefixes):
            raise UsageError(f"There is no `train` folder beside {listing(sorted(splits))}.")
        return False
    inside = {parts[1] for parts in prefixes if len(parts) == 2 and parts[0] in splits}
    if splits == tops or len(splits) > 1 or inside & tops:
        return True
    if any(len(parts) == 2 and parts[0] in splits for parts in prefixes):
        raise UsageError(
            f"`{min(splits)}` has subfolders and lies beside {listing(sorted(tops - splits))}, "
            "so it may be a split or a class. Name the splits train, val and test, or rename "
            "the class."
        )
    return False
