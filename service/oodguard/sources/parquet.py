"""Parquet as Hugging Face writes it, with the images inside or with their paths."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from oodguard.errors import UsageError, listing, needs_extra
from oodguard.sources.tables import MAX_ROWS, NoPathColumnError, Row, find_columns, make_row

MAX_COLUMN_CHUNK_BYTES = 2_000_000_000
ROWS_AT_ONCE = 8

Store = Callable[[str, bytes], None]
"""Keeps an image's bytes under a name."""


def read_parquet(file: Path, store: Store) -> Iterator[tuple[Row, bool]]:
    """Yield each row, and whether its image was inside. If so, its path is the name in `store`."""
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError as error:
        raise UsageError(needs_extra(f"Reading {file}", "parquet")) from error
    try:
        with ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as parquet:
            _check_size(file, parquet.metadata)
            class_names = _class_names(parquet.schema_arrow)
            columns = _columns(file, parquet.schema_arrow, class_names)
            batches = parquet.iter_batches(ROWS_AT_ONCE, columns=list(columns.values()))
            for number, record in enumerate(row for each in batches for row in each.to_pylist()):
                place = f"{file}, row {number}"
                cells = {
                    role: _named(record[name], class_names.get(name), place)
                    for role, name in columns.items()
                }
                image: Any = cells["path"]
                if not isinstance(image, dict):
                    image = {"bytes" if isinstance(image, bytes | None) else "path": image}
                row = make_row(place, cells | {"path": image.get("path")})
                if is_inside := bool(image.get("bytes") or not row.path):
                    original = re.sub(r"[^\w.-]", "_", row.path.rpartition("/")[2])[-50:]
                    row = replace(row, path=f"{number}-{original}".rstrip("-."))
                    store(row.path, image.get("bytes") or b"")
                yield row, is_inside
    except (pyarrow.ArrowException, OSError, ValueError, TypeError) as error:
        raise UsageError(f"{file} cannot be read as Parquet: {error}") from error


def _check_size(file: Path, metadata: Any) -> None:
    if metadata.num_rows > MAX_ROWS:
        raise UsageError(f"{file} has {metadata.num_rows:,} rows; the limit is {MAX_ROWS:,}.")
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        sizes = (group.column(at).total_uncompressed_size for at in range(group.num_columns))
        if max(sizes, default=0) > MAX_COLUMN_CHUNK_BYTES:
            raise UsageError(
                f"A row group of {file} holds more than the limit of {MAX_COLUMN_CHUNK_BYTES:,} "
                "bytes. Write it with smaller row groups."
            )


def _class_names(schema: Any) -> dict[str, list[str]]:
    """The names behind the numbers of each ClassLabel column."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    match described:
        case {"info": {"features": dict(features)}}:
            return {
                column: feature["names"]
                for column, feature in features.items()
                if isinstance(feature, dict) and isinstance(feature.get("names"), list)
            }
    return {}


def _columns(file: Path, schema: Any, class_names: dict[str, list[str]]) -> dict[str, str]:
    """A column of images wins over one of paths, and a lone ClassLabel needs no known name."""
    columns = {role: schema.names[at] for role, at in find_columns(schema.names, file).items()}
    images = [
        field.name
        for field in schema
        if re.match(r"(large_)?binary|struct<.*\bbytes:", f"{field.type}")
    ]
    if len(images) > 1 and "image" not in images:
        raise UsageError(
            f"{file} has several columns of images: {listing(images)}. Name one image."
        )
    if images:
        columns["path"] = "image" if "image" in images else images[0]
    if "path" not in columns:
        raise NoPathColumnError(file, listing(schema.names))
    others = [name for name in class_names if name in schema.names and name not in columns.values()]
    return ({"label": others[0]} if len(others) == 1 else {}) | columns


def _named(value: object, names: list[str] | None, place: str) -> object:
    if names is None or not isinstance(value, int):
        return value
    if value >= len(names):
        raise UsageError(f"{place}: class {value} is not among the file's {len(names)} names.")
    return names[value] if value >= 0 else None  # A test split with no labels has -1.
