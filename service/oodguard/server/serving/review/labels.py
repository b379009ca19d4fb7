"""What may name a class, and one spelling for each."""

import unicodedata
from collections.abc import Sequence

from oodguard.class_folders import folder_name, label_of_folder
from oodguard.errors import InvalidValueError

LONGEST_LABEL = 100


def checked_label(given: str, classes: Sequence[str]) -> str:
    """Return the model's class that `given` names, or else a valid name for a new one."""
    # As a new class, `Shirt` would silently take shirts out of the calibration.
    if (known := spelt_as(given, classes)) in classes:
        return known
    name = " ".join(unicodedata.normalize("NFC", given).split())
    if not (0 < len(name) <= LONGEST_LABEL and name.isprintable()):
        raise InvalidValueError(f"A label is 1 to {LONGEST_LABEL} printable characters.")
    if label_of_folder(folder_name(name)) != name:
        raise InvalidValueError("That label is too long for a folder's name; shorten it.")
    return name


def spelt_as(label: str, in_use: Sequence[str]) -> str:
    """Return the first name in use that differs only in case or spacing, or else `label`."""
    if label in in_use:
        return label
    wanted = folded(label)
    return next((name for name in in_use if folded(name) == wanted), label)


def folded(label: str) -> str:
    return " ".join(unicodedata.normalize("NFD", label).casefold().split())
