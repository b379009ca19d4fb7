"""The names of a user's classifier's outputs, matched to the data's classes."""

import os
import re
from collections import Counter
from pathlib import Path

from timm.data import ImageNetInfo

from oodguard.class_folders import class_name
from oodguard.errors import UsageError, listing
from oodguard_training.models.class_names import read_names, without_numbers
from oodguard_training.progress import say

IMAGENET_CLASSES = 1000


def told_names(told: str | os.PathLike[str] | list[str] | None) -> list[str] | None:
    """Read `--classes`: a list, names with commas, or a file."""
    if told is None or isinstance(told, list | tuple):
        return told and list(told)
    if isinstance(told, str) and "," in told and not os.path.isfile(told):  # noqa: PTH113 (too long a name is no error to it)
        return [name for name in told.split(",") if name.strip()]
    return read_names(Path(told))


def class_order(
    told: list[str] | None, own: list[str] | None, folders: list[str], output_count: int
) -> list[str]:
    """Name each output: as `told`, by the classifier's `own` names, or as the sorted `folders`."""
    counts = f"The classifier has {output_count} outputs"
    if told is not None:
        names = _matched(told, folders)
        if missing := sorted(set(folders) - set(names)):
            unused = [name for name in names if name not in folders]
            raise UsageError(
                f"--classes and the data's folders differ in: {listing(missing + unused, 20)}. "
                "Each folder must be named, once."
            )
        if len(names) != output_count:
            raise UsageError(f"{counts}, and --classes names {len(names)}.")
        return names
    candidates = [own] if own and len(own) == output_count else []
    if output_count == IMAGENET_CLASSES:
        imagenet = ImageNetInfo("imagenet-1k")
        candidates += [imagenet.label_names(), list(imagenet.label_descriptions(detailed=False))]
    candidates = [_matched(names, folders) for names in candidates]
    for names in candidates:
        if set(folders) <= set(names):
            return names
    names = candidates[0] if candidates else []
    stays_sorted = all(
        name == f for name, f in zip(names, folders, strict=False) if name in folders
    )
    if output_count == len(folders) and stays_sorted:
        if names:
            say(f"Its own classes ({listing(names, 5)}) are taken to be the folders, sorted")
        return folders
    if names:
        raise UsageError(
            f"{counts}, and these folders match none of its classes, or several: "
            f"{listing(sorted(set(folders) - set(names)), 20)}. Its classes: {listing(names, 20)}. "
            "Rename the folders, or name every output in order with --classes."
        )
    advice = "Name every output in order with --classes; only some need a folder."
    raise UsageError(
        f"{counts}, and the data has {len(folders)} classes: {listing(folders, 20)}. "
        f"{advice if output_count > len(folders) else 'Each folder needs an output.'}"
    )


def _matched(names: list[str], folders: list[str]) -> list[str]:
    """Spell the names as the folders do, less any line numbers that the folders do not have."""
    names = [name.strip() for name in names]
    readings = [_spelled(each, folders) for each in (without_numbers(names), names) if each]
    return max(readings, key=lambda reading: len(set(reading) & set(folders)))


def _spelled(names: list[str], folders: list[str]) -> list[str]:
    spelled = [class_name(name) for name in names]
    # The whole name counts first; then one of its synonyms, as in "tench, Tinca tinca".
    whole = [{_plain(name)} for name in spelled]
    synonyms = [set(map(_plain, name.split(","))) for name in spelled]
    for folder in sorted(set(folders) - set(spelled)):
        for forms in (whole, synonyms):
            places = [at for at, own in enumerate(forms) if _plain(folder) in own]
            if len(places) == 1 and spelled[places[0]] not in folders:
                spelled[places[0]] = folder
                break
    repeats = Counter(spelled)  # ImageNet has two cranes.
    return [f"{name} ({at})" if repeats[name] > 1 else name for at, name in enumerate(spelled)]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
