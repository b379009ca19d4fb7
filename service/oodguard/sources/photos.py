"""What a source says of its photos."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from oodguard.class_folders import class_name


@dataclass(frozen=True)
class ListedPhoto:
    path: Path
    name: str
    """Where it is within the source, with `/` between folders."""
    label: str = ""
    """Like `split` and `group`, from a table; empty where none says."""
    split: str = ""
    group: str = ""

    @property
    def folders(self) -> tuple[str, ...]:
        return tuple(self.name.split("/")[:-1])


@dataclass(frozen=True)
class Listing:
    source: Path
    photos: list[ListedPhoto]
    is_table: bool = False
    """Whether a table gives the classes. If not, the folders do."""
    other_tables: Sequence[Path] = ()
    """Files beside the photos that gave no labels, but may hold some."""

    def class_of(self, photo: ListedPhoto) -> str:
        """Its label or its top folder; empty if it has none."""
        if self.is_table:
            return photo.label
        return class_name(photo.folders[0]) if photo.folders else ""

    def held_out(self, wanted: Literal["val", "test"]) -> Self:
        """Of a table with several splits, `wanted`, or else the other one that is not train."""
        splits = {photo.split or "train" for photo in self.photos}
        if len(splits) == 1:
            return self
        chosen = wanted if wanted in splits else min(splits - {"train"})
        return replace(self, photos=[photo for photo in self.photos if photo.split == chosen])
