"""Which photo belongs to which class and split, going by a source's table or its folders."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from oodguard.class_folders import SPLIT_BY_FOLDER, class_name
from oodguard.errors import UsageError, listing
from oodguard.folders import is_folder
from oodguard.sources import ListedPhoto, Listing, list_photos, shown_path

TABLE_START_BYTES = 10_000_000

Located = list[tuple[ListedPhoto, tuple[str, ...]]]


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
    """Return the photos that have a class, and those that have none.

    Where no table labels them, `root` is `class/image`, `train|val|test/class/image`, or the
    images of a single class.
    """
    listed = list_photos(root)
    if listed.is_table:
        return _from_table(listed)
    name = root.resolve().name if is_folder(root) else root.stem
    entries, strays = _from_folders(root, name, [(p, p.folders) for p in listed.photos])
    if len({entry.class_name for entry in entries}) == 1:
        _refuse_unread_labels(listed)
    return entries, strays


def read_held_out(source: Path, classes: set[str]) -> list[Entry]:
    """Take the photos of `source` as `val`. Those with no label or class's folder get no name."""
    listed = list_photos(source).held_out("val")
    names = [listed.class_of(photo) for photo in listed.photos]
    is_labelled = listed.is_table or classes.intersection(names)
    if is_labelled and (foreign := sorted(set(names) - classes - {""})):
        raise UsageError(f"{source} has classes that the data lacks: {listing(foreign)}.")
    return [
        Entry(photo.path, "val", name if name in classes else "", "/".join(below), photo.group)
        for photo, name in zip(listed.photos, names, strict=True)
        for below in [() if listed.is_table else photo.folders[name in classes :]]
    ]


def refuse_namesakes(classes: Collection[str], among: Collection[str] | None = None) -> None:
    """`Cat` beside `cat` is nearly always one class, which no model could then tell apart.

    With `among`, only clashes that involve one of those count.
    """
    spellings: dict[str, list[str]] = {}
    for name in sorted(classes):
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
        spellings.setdefault(re.sub(r"\.0?$", "", plain), []).append(name)
    clashes = [names for names in spellings.values() if len(names) > 1]
    if alike := [" and ".join(map(repr, c)) for c in clashes if set(c) & set(among or classes)]:
        raise UsageError(
            f"These classes differ only in letter case, spaces or a final point: {listing(alike)}. "
            "Give each class one spelling, or pass --case-sensitive if they are different classes."
        )


def _from_table(listed: Listing) -> tuple[list[Entry], list[Path]]:
    labelled = [photo for photo in listed.photos if photo.label]
    if not labelled:
        raise UsageError(f"{listed.source} has no labels. Put the classes in a column `label`.")
    splits = {photo.split or "train" for photo in labelled}
    if len(splits) > 1 and "train" not in splits:
        raise UsageError(f"{listed.source} has no `train` split beside val and test.")
    entries = [
        Entry(p.path, p.split if p.split and len(splits) > 1 else "train", p.label, group=p.group)
        for p in labelled
    ]
    return entries, [photo.path for photo in listed.photos if not photo.label]


def _from_folders(root: Path, name: str, located: Located) -> tuple[list[Entry], list[Path]]:
    wrapper = _split_wrapper([folders for _, folders in located])
    if wrapper is not None:
        return _from_folders(root / wrapper, wrapper, [(p, f[1:]) for p, f in located if f])
    has_splits = _has_splits({folders[:2] for _, folders in located if folders})
    if has_splits:
        located = _within_splits(root, located)
    depth = 1 if has_splits else 0
    single_class = all(len(folders) <= depth for _, folders in located)
    entries, strays = [], []
    for photo, folders in located:
        if len(folders) < (depth if single_class else depth + 1):
            strays.append(photo.path)
        else:
            split = photo.split or (SPLIT_BY_FOLDER[folders[0].lower()] if has_splits else "train")
            folder, below = name if single_class else folders[depth], folders[depth + 1 :]
            entries.append(
                Entry(photo.path, split, class_name(folder), "/".join(below), photo.group)
            )
    return entries, strays


def _refuse_unread_labels(listed: Listing) -> None:
    """Photos would make one class, with an accuracy of 100%, if their labels went unread."""
    stems = {_words(photo.path.stem)[-1] for photo in listed.photos}
    for table in listed.other_tables:
        with table.open(errors="replace") as file:
            named = stems.intersection(_words(file.read(TABLE_START_BYTES)))
        if 2 * len(named) > len(stems) > 1:
            raise UsageError(
                f"The photos in {listed.source} would be one class, but {shown_path(table)} lists "
                "them. If it has their classes, give it as the data, in CSV with the columns "
                "`path` and `label`. If they are one class, move it out."
            )


def _words(text: str) -> list[str]:
    return re.findall(r"[\w-]+", text) or [""]


def _within_splits(root: Path, located: Located) -> Located:
    """Take a class's folder beside the splits, as an unzipped export leaves it, for training."""
    beside = {parts[0] for _, parts in located if parts and parts[0].lower() not in SPLIT_BY_FOLDER}
    classes = {class_name(f[1]) for _, f in located if len(f) > 1 and f[0] not in beside}
    if unknown := sorted(name for name in beside if class_name(name) not in classes):
        raise UsageError(
            f"These folders of images in {root} are neither a split nor one of its classes: "
            f"{listing(unknown)}. Move each into train/ to make it a class, or out of {root}."
        )
    return [(photo, ("train", *f) if f and f[0] in beside else f) for photo, f in located]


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
