"""Labelled images as a zip of class/image.png, the layout that `fit` and `add-class` read."""

import io
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from oodguard.class_folders import folder_name
from oodguard.server.serving.review.labels import folded
from oodguard.server.serving.review.store import KeptImage, distinct

OUTLIERS_FOLDER = "outliers"

Kind = Literal["all", "known", "new", "none"]


def export_paths(
    kept: Sequence[KeptImage], classes: Sequence[str], kind: Kind, only: Sequence[str]
) -> dict[str, KeptImage]:
    """Choose labelled images by their kind of class, and by `only` unless it is empty."""
    wanted = {folded(label) for label in only}
    # One folder for each class, even if its labels were stored in several spellings.
    spellings = {folded(label): label for label in classes}
    paths = {}
    for image in distinct(image for image in kept if image.labelled):
        if (label := image.label) is None:
            folder, chosen = OUTLIERS_FOLDER, kind == "none"
        else:
            name = label if label in classes else spellings.setdefault(folded(label), label)
            of_kind = kind in ("all", "known" if name in classes else "new")
            folder, chosen = folder_name(name), of_kind and (not only or folded(label) in wanted)
        if chosen:
            # Named by content, so that exports can be unpacked over each other.
            paths[f"{folder}/{image.pixel_digest}.png"] = image
    return paths


def zipped(files: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
    """Yield an archive piece by piece, holding one file at a time."""
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name, content in files:
            archive.writestr(name, content)
            yield pipe.take()
    yield pipe.take()


class _Pipe(io.BytesIO):
    """Told that it cannot seek, zipfile never returns to what it has written."""

    def tell(self) -> int:
        raise OSError("not seekable")

    def take(self) -> bytes:
        written = self.getvalue()
        self.truncate(self.seek(0))
        return written
