"""From a source's path to its photos."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from oodguard.errors import UsageError
from oodguard.folders import find_files, is_folder, is_image
from oodguard.sources.parquet import read_parquet
from oodguard.sources.photos import ListedPhoto, Listing
from oodguard.sources.tables import (
    MAX_ROWS,
    SPLIT_BY_NAME,
    NoPathColumnError,
    Row,
    read_csv,
    read_json_lines,
)
from oodguard.sources.unpacking import Unpacked, shown_path, shown_text
from oodguard.sources.zips import unpack_zip

TEXT_TABLES = {".csv": read_csv, ".tsv": read_csv, ".jsonl": read_json_lines}
METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
MAY_HOLD_LABELS = (*TEXT_TABLES, ".json", ".txt")
SHARD = re.compile(r"-\d{5}-of-\d{5}")
MOST_ILLUSTRATIONS = 9  # A data set's card may have a few images beside the shards.
ADVICE_BY_SUFFIX = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "Save it as CSV UTF-8."),
    **dict.fromkeys((".tar", ".gz", ".tgz", ".xz", ".7z", ".rar"), "Unpack it first."),
    ".arrow": "Write the data set with `to_parquet`.",
}

Found = tuple[Row, ListedPhoto]


def is_source(path: str | os.PathLike[str]) -> bool:
    """Whether `path` stands for several photos, and is not one image's."""
    path = Path(path)
    has_photos = path.suffix.lower() in (*TEXT_TABLES, ".parquet", ".zip") and not is_image(path)
    return has_photos or is_folder(path) or _zip_around(path) is not None


def find_photos(source: str | os.PathLike[str]) -> list[Path]:
    """A file for each photo of `source`, where labels do not matter."""
    return [photo.path for photo in list_photos(source, labels=False).photos]


def list_photos(source: str | os.PathLike[str], *, labels: bool = True) -> Listing:
    """List at least one photo, in a stable order. Without `labels`, metadata files are not read."""
    source = Path(source)
    try:
        archive = _zip_around(source)
        found = (
            _read_zip(archive, source, labels) if archive else _read(source, source, labels, None)
        )
    except UsageError as error:
        raise UsageError(shown_text(str(error))) from error
    if not found.photos:
        raise UsageError(f"There are no images in {source}.")
    return found


def _read(source: Path, place: Path, labels: bool, within: Unpacked | None) -> Listing:
    """`place` is where `source` is on disk, which differs if it is `within` a zip."""
    suffix = place.suffix.lower()
    if is_folder(place):
        return _read_folder(source, place, labels, within)
    if not os.path.isfile(place):  # noqa: PTH113 (never raises)
        raise UsageError(f"{source} is not a folder or a file.")
    if suffix == ".parquet":
        return _table_listing(source, _shard_rows(place, place.parent, within), labels)
    if suffix in TEXT_TABLES:
        rows = (_beside(place, place.parent, row, within) for row in TEXT_TABLES[suffix](place))
        return _table_listing(source, rows, labels)
    advice = ADVICE_BY_SUFFIX.get(suffix, "")
    raise UsageError(f"{source} is not a folder, a zip, CSV, JSON Lines or Parquet. {advice}")


def _read_folder(source: Path, root: Path, labels: bool, within: Unpacked | None) -> Listing:
    files = find_files(root)
    photos = {p: ListedPhoto(p, p.relative_to(root).as_posix()) for p in filter(is_image, files)}
    others = [path for path in files if path not in photos and os.path.isfile(path)]  # noqa: PTH113
    metadata = [path for path in others if path.name.lower() in METADATA_FILES]
    shards = [p for p in others if p.suffix.lower() == ".parquet" and p not in metadata]
    if shards and len(photos) <= MOST_ILLUSTRATIONS * bool(SHARD.search(shards[0].name)):
        rows = (row for shard in shards for row in _shard_rows(shard, root, within))
        return _table_listing(source, rows, labels)
    if not photos and (tables := [p for p in others if p.suffix == ".arrow"]):
        raise UsageError(f"{tables[0]} is not read. {ADVICE_BY_SUFFIX['.arrow']}")

    found = (
        [row for file in metadata for row in _metadata_rows(file, root, within)] if labels else []
    )
    is_table = any(row.label for row, _ in found)
    if not is_table:  # The folders give the classes, so a row with no image says nothing.
        found = [(row, photo) for row, photo in found if photo.path in photos]
    photos |= {photo.path: photo for photo in _once_each(found, labels)}
    if is_table:
        photos = {
            path: replace(photo, split=photo.split or _split_in(photo.folders))
            for path, photo in photos.items()
        }
    tables = [path for path in others if path.suffix.lower() in MAY_HOLD_LABELS]
    return Listing(source, list(photos.values()), is_table, tables)


def _read_zip(archive: Path, source: Path, labels: bool) -> Listing:
    unpacked = _unzipped(archive, _identity(archive))
    root = unpacked.folder
    # Zipping a folder puts that folder around everything. A lone class's folder stays.
    if len(tops := list(root.iterdir())) == 1 and is_folder(top := tops[0]):
        is_wrapper = top.name == archive.stem or any(map(is_folder, top.iterdir()))
        root = top if is_wrapper else root
    if (inner := source.relative_to(archive)).parts:
        places = [base / inner for base in (unpacked.folder, root) if (base / inner).exists()]
        if not places or ".." in inner.parts:
            raise UsageError(f"{archive} does not hold {inner}.")
        root = places[0]
    return _read(source, root, labels, unpacked)


def _zip_around(path: Path) -> Path | None:
    zips = (each for each in (path, *path.parents) if each.suffix.lower() == ".zip")
    return next((each for each in zips if os.path.isfile(each) and not is_image(each)), None)  # noqa: PTH113


def _identity(file: Path) -> tuple[Path, int, int]:
    """Changes with the file, so that a job unpacks it once however often it asks."""
    return file.resolve(), file.stat().st_size, file.stat().st_mtime_ns


@cache
def _unzipped(archive: Path, _: object) -> Unpacked:
    unpacked = Unpacked(archive, archive.stat().st_size)
    try:
        unpack_zip(archive, unpacked)
    except BaseException:
        unpacked.remove()
        raise
    return unpacked


def _shard_rows(file: Path, root: Path, within: Unpacked | None) -> list[Found]:
    """A shard's split is in its name or its folder, as in `train-00000-of-00002.parquet`."""
    parts = file.relative_to(root).parts
    split = _split_in(re.split(r"[-_. \d]", "-".join(reversed(parts))))
    return [
        (row, replace(photo, split=photo.split or split))
        for row, photo in _parquet_rows(file, root, within, _identity(file))
    ]


@cache
def _parquet_rows(file: Path, root: Path, within: Unpacked | None, _: object) -> list[Found]:
    own = cache(partial(Unpacked, shown_path(file), file.stat().st_size))

    def store(name: str, image: bytes) -> None:
        (within or own()).reserve(len(image), 1)
        with own().create((name,)) as unpacked:
            unpacked.write(image)

    found = []
    for row, is_inside in read_parquet(file, store):
        row, photo = _beside(file, root, row, within)
        if is_inside:
            name = f"{file.relative_to(root).as_posix()}/{row.path}"
            photo = replace(photo, path=own().folder / row.path, name=name)
        found.append((row, photo))
    return found


def _metadata_rows(file: Path, root: Path, within: Unpacked | None) -> Iterator[Found]:
    try:
        if read := TEXT_TABLES.get(file.suffix.lower()):
            yield from _bounded(file, (_beside(file, root, row, within) for row in read(file)))
        else:
            yield from _parquet_rows(file, root, within, _identity(file))
    except NoPathColumnError:
        return  # It is about something else.


def _beside(table: Path, root: Path, row: Row, within: Unpacked | None) -> Found:
    """A row's path is relative to the table's folder."""
    if not row.path:
        raise UsageError(f"{row.place} has no path.")
    path = table.parent / row.path
    if within and not Path(os.path.normpath(path)).is_relative_to(within.folder):
        raise UsageError(f"{table} names {row.path!r}, which is outside the zip.")
    name = path.relative_to(root) if path.is_relative_to(root) else path
    return row, ListedPhoto(path, name.as_posix(), row.label or "", row.split, row.group)


def _table_listing(source: Path, rows: Iterable[Found], labels: bool) -> Listing:
    return Listing(source, _once_each(_bounded(source, rows), labels), is_table=True)


def _bounded(source: Path, rows: Iterable[Found]) -> Iterator[Found]:
    for count, found in enumerate(rows):
        if count == MAX_ROWS:
            raise UsageError(f"{source} has more than the limit of {MAX_ROWS:,} rows.")
        yield found


def _once_each(rows: Iterable[Found], labels: bool) -> list[ListedPhoto]:
    """Drop repeated rows. A few missing files are left for the reader of the photos to report."""
    first: dict[Path, Found] = {}
    for row, photo in rows:
        earlier, known = first.setdefault(photo.path, (row, photo))
        if labels and known != photo:
            raise UsageError(
                f"{row.place} gives {row.path} another label, split or group than "
                f"{earlier.place} does. A photo has one of each."
            )
    missing = [(row, path) for path, (row, _) in first.items() if not os.path.lexists(path)]
    if 2 * len(missing) > len(first):
        row, path = missing[0]
        raise UsageError(
            f"{row.place} names {row.path!r}, but there is no {path}. In all, "
            f"{len(missing)} of {len(first)} files are missing. Paths are absolute or relative to "
            "the table's folder, and URLs are never fetched."
        )
    return [photo for _, photo in first.values()]


def _split_in(words: Iterable[str]) -> str:
    return next(filter(None, (SPLIT_BY_NAME.get(word.lower()) for word in words)), "")
