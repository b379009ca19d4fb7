"""Lists of class names, as training tools write them."""

import ast
import json
import re
from pathlib import Path

from oodguard.errors import UsageError

NUMBERED = re.compile(r"(\d+)\s*[\s:,;.=]\s*(\S.*)")
NESTED_UNDER = ("id2label", "names", "labels", "classes", "label2id", "class_to_idx")


def read_names(path: Path) -> list[str]:
    try:
        names = parse_names(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"The class list {path} cannot be read as UTF-8 text: {error}.") from error
    if not names:
        raise UsageError(
            f"{path} must hold one class name a line, or JSON: a list of names, or a mapping "
            "between names and the numbers from 0, such as id2label."
        )
    return names


def parse_names(text: str) -> list[str] | None:
    """Read lines, names with commas on one line, JSON, or a Python list or dict."""
    if not text.lstrip().startswith(("[", "{")):
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        return [name.strip() for name in lines[0].split(",")] if len(lines) == 1 else lines
    for parse in (json.loads, ast.literal_eval):
        try:
            return names_in(parse(text.strip()))
        except ValueError, SyntaxError, TypeError, RecursionError:
            continue
    return None


def names_in(value: object) -> list[str] | None:
    if isinstance(value, list | tuple):
        return list(map(str, value)) if all(isinstance(v, str | int) for v in value) else None
    if not isinstance(value, dict):
        return None
    for key in NESTED_UNDER:
        if isinstance(value.get(key), dict | list):
            return names_in(value[key])
    numbers = [str(number) for number in range(len(value))]
    by_name = {str(number): name for name, number in value.items()}
    by_number = {str(number): name for number, name in value.items()}
    # With classes that are themselves numbers, only the type tells which side is the index.
    is_by_name = all(isinstance(number, int) for number in value.values())
    for mapping in (by_name, by_number) if is_by_name else (by_number, by_name):
        if set(mapping) == set(numbers):
            return names_in([mapping[number] for number in numbers])
    return None


def without_numbers(names: list[str]) -> list[str] | None:
    """Lines such as `0 cat` or `1: dog` in the order of their numbers, if all count from 0 or 1."""
    matches = [NUMBERED.fullmatch(name) for name in names]
    numbered = sorted((int(found[1]), found[2]) for found in matches if found)
    numbers = [number for number, _ in numbered]
    if numbers not in (list(range(len(names))), list(range(1, len(names) + 1))):
        return None
    return [name for _, name in numbered]
