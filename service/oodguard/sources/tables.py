"""Tables with a row for each photo: CSV as spreadsheets save it, and JSON Lines."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from oodguard.class_folders import SPLIT_BY_FOLDER
from oodguard.errors import UsageError, listing
from oodguard.text import printable, read_text

MAX_ROWS = 2_000_000
MOST_TITLE_LINES = 50
DELIMITERS = ",;\t|"
# The first name of each that a table has is taken.
COLUMN_NAMES = {
    "path": "path file_name filename file_path filepath image_path img_path image_file_name file "
    "image_name image img photo",
    "label": "label labels class class_name label_name fine_label category target",
    "split": "split subset partition set",
    "group": "group group_id",
}
SPLIT_BY_NAME = SPLIT_BY_FOLDER | {
    "dev": "val",
    "calibration": "val",
    "eval": "test",
    "evaluation": "test",
}
# The first cell of a row of totals, a comment or a code fence.
NO_PHOTO = re.compile(r"(grand )?total:?|# [^.]*\.?|```", re.IGNORECASE)
FORMULA_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)")


class NoPathColumnError(UsageError):
    def __init__(self, table: Path, start: str) -> None:
        super().__init__(
            f"{table} has no column of paths: it starts with {start[:120]!r}. Give it the header "
            "`path,label`, with `split` and `group` if you have them."
        )


@dataclass(frozen=True)
class Row:
    """`label` is None if the table has no such column."""

    place: str
    path: str
    label: str | None
    split: str
    group: str


def find_columns(header: Sequence[str], table: Path) -> dict[str, int]:
    """Where each of path, label, split and group is, for those that the header has."""
    names = [re.sub(r"[\s_-]+", "_", name.strip().casefold()).strip("_\ufeff") for name in header]
    found = {}
    for role, known in COLUMN_NAMES.items():
        if name := next((name for name in known.split() if name in names), None):
            if names.count(name) > 1:
                raise UsageError(f"{table} has two columns called {name}; rename one.")
            found[role] = names.index(name)
    return found


def make_row(place: str, cells: Mapping[str, object]) -> Row:
    """Check one row's cells, which are keyed by their role."""
    text = {role: _text(value, place, role) for role, value in cells.items()}
    split = text.get("split", "")
    if split and split.lower() not in SPLIT_BY_NAME:
        raise UsageError(f"{place}: the split {split!r} is not train, val or test.")
    label = text.get("label")
    return Row(
        place,
        text.get("path", "").replace("\\", "/"),
        label and printable(unicodedata.normalize("NFC", " ".join(label.split()))),
        SPLIT_BY_NAME.get(split.lower(), ""),
        # Two spellings of one group must not land on two sides of a split.
        unicodedata.normalize("NFC", text.get("group", "")).casefold(),
    )


def read_csv(table: Path) -> Iterator[Row]:
    text = read_text(table)
    delimiter, header_line, header = _find_header(text, table)
    columns = find_columns(header, table)
    lines = islice(io.StringIO(text, newline=""), header_line, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            place = f"{table}, line {header_line + reader.line_num}"
            if not "".join(cells).strip() or cells == header or _is_remark(cells, columns):
                continue
            if "".join(cells[len(header) :]).strip():
                raise UsageError(
                    f"{place} has more cells than the header. Put a value that holds "
                    f"{delimiter!r} in double quotes."
                )
            cells += [""] * (len(header) - len(cells))
            if any(re.search(r"[\r\n]", cells[at].strip()) for at in columns.values()):
                raise UsageError(f"{place}: a cell has several lines. Is a quote left open?")
            yield make_row(place, {role: cells[at] for role, at in columns.items()})
    except csv.Error as error:
        raise UsageError(f"{table}, line {header_line + reader.line_num}: {error}.") from error


def read_json_lines(table: Path) -> Iterator[Row]:
    has_paths = False
    for number, line in enumerate(io.StringIO(read_text(table), newline=None), 1):
        if not line.strip():
            continue
        place = f"{table}, line {number}"
        try:
            record = json.loads(line)
        except ValueError, RecursionError:
            record = None
        if not isinstance(record, dict):
            raise UsageError(f"{place} is not a JSON object. Each photo's must fill one line.")
        columns, values = find_columns(list(record), table), list(record.values())
        if not (has_paths := has_paths or "path" in columns):
            raise NoPathColumnError(table, listing(list(record)))
        yield make_row(place, {role: values[at] for role, at in columns.items()})


def _find_header(text: str, table: Path) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells of the first row that names the most known columns."""
    lines = list(islice(io.StringIO(text, newline=""), MOST_TITLE_LINES))
    candidates = []
    for number, line in enumerate(lines, 1):
        for delimiter in DELIMITERS:
            start = line[: csv.field_size_limit()]
            cells = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])
            if "path" in (columns := find_columns(cells, table)):
                candidates.append((len(columns), delimiter, number, cells))
    if not candidates:
        raise NoPathColumnError(table, next((line.strip() for line in lines if line.strip()), ""))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _is_remark(cells: list[str], columns: dict[str, int]) -> bool:
    """`Total` may also be the label of a photo whose path comes later in the row."""
    at = columns["path"]
    return bool(NO_PHOTO.fullmatch(cells[0])) and (at == 0 or not "".join(cells[at : at + 1]))


def _text(value: object, place: str, role: str) -> str:
    if isinstance(value, list) and len(value) == 1:
        [value] = value
    if isinstance(value, list | dict | bytes):
        raise UsageError(f"{place}: the {role} is not one name or number. A photo has one class.")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    # pandas writes whole numbers as floats once one of them is missing.
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    if FORMULA_ERROR.fullmatch(text) or "\0" in text:
        raise UsageError(f"{place}: the {role} is {text[:120]!r}. Correct it, or delete the row.")
    return text
