"""Folders of images: naming them, drawing from them, and scoring them as they would be served."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from rich.markup import escape

from oodguard.class_folders import SPLIT_BY_FOLDER
from oodguard.errors import ImageError, ScoreError, UsageError, listing
from oodguard.folders import is_folder
from oodguard.guard import Guard
from oodguard.images import InputSpec, Pixels, decode, pixel_digest
from oodguard.sources import list_photos
from oodguard.text import printable
from oodguard_training.evaluate.config import EvalConfig
from oodguard_training.metrics import Scores
from oodguard_training.progress import track

GENERIC_FOLDERS = {*SPLIT_BY_FOLDER, "images", "data"}


@dataclass(frozen=True)
class ImageSet:
    """A folder's images in a seeded random order, so that the first n are a fair sample."""

    name: str
    folder: Path
    paths: list[Path]
    captions: Mapping[Path, str] = field(kw_only=True)
    labels: Mapping[Path, str] = field(kw_only=True)

    @classmethod
    def draw(cls, name: str, folder: Path, effort: EvalConfig, *, is_id: bool = False) -> ImageSet:
        """`folder` may be any source. If a table has splits, the ID photos are its test split."""
        listed = list_photos(folder).held_out("test") if is_id else list_photos(folder)
        order = np.random.default_rng(effort.seed).permutation(len(listed.photos))[: effort.limit]
        photos = [listed.photos[index] for index in order]
        return cls(
            name,
            folder,
            [photo.path for photo in photos],
            captions={photo.path: photo.name for photo in photos},
            labels={photo.path: listed.class_of(photo) for photo in photos},
        )

    def caption(self, path: Path) -> str:
        return printable(self.captions[path])

    def class_of(self, path: Path) -> str | None:
        return self.labels[path] or None


@dataclass(frozen=True)
class ScoredSet(ImageSet):
    """The usable images, with what the served graph says of each. No pixels are kept."""

    scores: Scores
    predictions: list[str]
    confidences: Scores
    skipped: list[str]
    spec: InputSpec

    def pixels(self, indices: Iterable[int]) -> Pixels:
        return np.stack([decode(self.paths[index], self.spec) for index in indices])

    def only(self, paths: Sequence[Path]) -> ScoredSet:
        index_of = {path: index for index, path in enumerate(self.paths)}
        rows = [index_of[path] for path in paths]
        return replace(
            self,
            paths=list(paths),
            scores=self.scores[rows],
            predictions=[self.predictions[row] for row in rows],
            confidences=self.confidences[rows],
        )


def name_folders(folders: Sequence[Path]) -> dict[str, Path]:
    """Name `mnist/test` mnist; where names would clash, use as much of the path as it takes."""
    paths = [folder.resolve() for folder in folders]
    if repeated := sorted({str(path) for path in paths if paths.count(path) > 1}):
        raise UsageError(f"Each folder can be given only once: {listing(repeated)}.")
    names = [
        next((part for part in reversed(parts) if part.lower() not in GENERIC_FOLDERS), "")
        for parts in ((path if is_folder(path) else path.with_suffix("")).parts for path in paths)
    ]
    for depth in range(2, 1 + max((len(path.parts) for path in paths), default=0)):
        names = [
            name if names.count(name) == 1 else "/".join(path.parts[-depth:])
            for name, path in zip(names, paths, strict=True)
        ]
    return dict(zip(map(printable, names), folders, strict=True))


def check_classes(inside: ImageSet, classes: Sequence[str]) -> None:
    """Accept `class/image` with the bundle's classes, or a folder of images with no classes."""
    found = {inside.class_of(path) for path in inside.paths}
    if unknown := sorted(name for name in found if name is not None and name not in classes):
        has_splits = any(name.lower() in SPLIT_BY_FOLDER for name in unknown)
        advice = " Give one split's folder, such as test." if has_splits else ""
        raise UsageError(
            f"The ID folder {inside.folder} has classes that the bundle does not know: "
            f"{listing(unknown, 10)}. It knows: {listing(classes, 20)}.{advice}"
        )
    if None in found and len(found) > 1:
        strays = [inside.caption(path) for path in inside.paths if inside.class_of(path) is None]
        raise UsageError(
            f"These images in {inside.folder} have no label, or lie outside its class folders: "
            f"{listing(strays, 10)}."
        )


def score_set(
    guard: Guard, images: ImageSet, *, skip_unusable: bool, called: str = "the bundle"
) -> ScoredSet:
    """Score each image through the serving code, refusing those that would bend the figures."""
    paths, verdicts, unreadable, fitted = [], [], [], []
    futures = track(
        guard.batcher.stream(images.paths), f"Scoring {escape(images.name)}", len(images.paths)
    )
    for path, future in zip(images.paths, futures, strict=True):
        try:
            scored = future.result()
        except ImageError as error:
            unreadable.append(f"{images.caption(path)} ({error})")
            continue
        except ScoreError as error:
            raise ScoreError(f"{path}: {error}") from error
        if pixel_digest(scored.pixels) in guard.bundle.fitted:
            fitted.append(images.caption(path))
            continue
        paths.append(path)
        verdict = guard.verdict(scored, top_k=1)
        verdicts.append((verdict.ood_score, verdict.label, verdict.confidence))

    problems = [
        f"{len(names)} of {len(images.paths)} images {problem}: {listing(names, 10)}."
        for problem, names in [
            ("cannot be read", unreadable),
            (f"are photos that {called} was fitted on, which would flatter it", fitted),
        ]
        if names
    ]
    if problems and not (skip_unusable and paths):
        advice = "Pass --skip-unusable to leave them out." if paths else "No image is left."
        raise UsageError(f"In {images.folder}, {' '.join(problems)} {advice}")
    skipped = [f"Left out of {images.name}: {problem}" for problem in problems]
    scores, predictions, confidences = zip(*verdicts, strict=True)
    return ScoredSet(
        images.name,
        images.folder,
        paths,
        np.array(scores),
        list(predictions),
        np.array(confidences),
        skipped,
        guard.manifest.input,
        captions=images.captions,
        labels=images.labels,
    )
