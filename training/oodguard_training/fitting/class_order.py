"""The order of a user's classifier's outputs."""

import json
from pathlib import Path

from oodguard.class_folders import class_name
from oodguard.errors import UsageError, listing


def class_order(told: str | list[str] | None, found: list[str]) -> list[str]:
    """Read the classifier's classes: a list, names with commas, or a text or JSON file of them."""
    if told is None:
        return found
    if isinstance(told, str):
        told = _read_names(Path(told)) if "," not in told else told.split(",")
    names = [class_name(name.strip()) for name in told if name.strip()]
    if sorted(names) != found:
        differing = sorted(set(names) ^ set(found)) or ["a name is repeated"]
        raise UsageError(f"--classes and the data's folders differ in: {listing(differing, 20)}.")
    return names


def _read_names(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        names = json.loads(text) if text.lstrip().startswith(("[", "{")) else text.splitlines()
    except (OSError, ValueError) as error:
        raise UsageError(f"The class list {path} cannot be read as UTF-8 text: {error}.") from error
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{path} must hold one class name a line, or a JSON list of names.")
    return names
