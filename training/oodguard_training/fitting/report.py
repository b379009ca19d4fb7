"""What `fit` found on photos that it was not fitted on, as a summary and an HTML report."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.stats import binom

from oodguard.bundle import Bundle
from oodguard.images import decode
from oodguard_training.data import UNLABELLED, Dataset, Photo
from oodguard_training.detectors.auto.selection import Selection
from oodguard_training.report import (
    ACCEPTED_COLOUR,
    REJECTED_COLOUR,
    figure_uri,
    thumbnail_uri,
    write_report,
)

LEAST_TYPICAL_SHOWN = 18
SURPRISE_LEVEL = 0.01


@dataclass(frozen=True)
class ClassRow:
    name: str
    trained_on: int
    held_out: int
    accuracy: float | None
    reject_rate: float | None
    over_rejected: bool


@dataclass(frozen=True, eq=False)
class FitSummary:
    """The arrays cover the held-out photos: the calibration ones, then the test ones."""

    bundle: Bundle
    dataset: Dataset
    predicted: NDArray[np.intp]
    scores: NDArray[np.float64]
    selection: Selection | None = None

    @property
    def report_path(self) -> Path:
        folder = self.bundle.path
        return folder.with_name(f"{folder.name}.report.html")

    @property
    def held_out(self) -> list[Photo]:
        return self.dataset.calibration + self.dataset.test

    @property
    def shortcuts(self) -> str:
        """The lossy steps that make the graph faster."""
        taken = self.bundle.manifest.provenance["shortcuts"]
        return " and ".join(map(str, taken)) if isinstance(taken, list) else ""

    @property
    def accuracy_split(self) -> str:
        return "test" if self.dataset.test else "calibration"

    @property
    def accuracy(self) -> float | None:
        """On the test split if there is one, else on the calibration photos that have a class."""
        first = len(self.dataset.calibration) if self.dataset.test else 0
        labels = self._labels[first:]
        return _share((self.predicted[first:] == labels)[labels != UNLABELLED])

    @property
    def test_reject_rate(self) -> float | None:
        return _share(self._rejected[len(self.dataset.calibration) :])

    @property
    def _labels(self) -> NDArray[np.intp]:
        return np.array([photo.label for photo in self.held_out])

    @property
    def _rejected(self) -> NDArray[np.bool_]:
        return self.scores >= self.bundle.calibration.threshold

    def class_rows(self) -> list[ClassRow]:
        trained_on = np.bincount([photo.label for photo in self.dataset.train])
        labels, rate, rows = self._labels, self.bundle.calibration.reject_rate, []
        grouped = np.where(labels == UNLABELLED, self.predicted, labels)
        for label, name in enumerate(self.dataset.classes):
            rejected = self._rejected[grouped == label]
            surprise = binom.sf(rejected.sum() - 1, len(rejected), rate)
            rows.append(
                ClassRow(
                    name,
                    trained_on=int(trained_on[label]),
                    held_out=len(rejected),
                    accuracy=_share(self.predicted[labels == label] == label),
                    reject_rate=_share(rejected),
                    over_rejected=bool(surprise < SURPRISE_LEVEL),
                )
            )
        return rows

    def lines(self) -> list[str]:
        dataset, calibration = self.dataset, self.bundle.calibration
        low, high = calibration.interval()
        chosen = f": {self.selection.chosen}" if self.selection else ""
        lines = [
            f"Bundle       {self.bundle.path}",
            f"Photos       {len(dataset.train)} to fit, {len(dataset.calibration)} to calibrate, "
            f"{len(dataset.test)} to test; classes: {len(dataset.classes)}",
            f"Left out     {len(dataset.unusable)} unusable, {len(dataset.copies)} copies",
            f"Detector     {self.bundle.manifest.method}{chosen}",
            f"Shortcuts    {self.shortcuts or 'none'}",
            f"Threshold    {calibration.threshold:.6g}, to reject "
            f"{calibration.reject_rate * 100:g}% of photos like these "
            f"(true rate {low:.1%} to {high:.1%})",
        ]
        if self.accuracy is not None:
            lines.append(f"Accuracy     {self.accuracy:.1%} on the {self.accuracy_split} photos")
        if self.test_reject_rate is not None:
            lines.append(f"Rejected     {self.test_reject_rate:.1%} of the test photos")
        lines += [
            f"Uneven       {row.reject_rate:.0%} of {row.name} is rejected; see --per-class"
            for row in self.class_rows()
            if row.over_rejected
        ]
        return [*lines, f"Report       {self.report_path}"]


def write_fit_report(summary: FitSummary, root: Path) -> None:
    def shown(path: Path) -> Path:
        return path.relative_to(root) if path.is_relative_to(root) else Path(*path.parts[-2:])

    manifest, photos = summary.bundle.manifest, summary.held_out
    least_typical = [
        {
            "uri": thumbnail_uri(decode(photos[index].path, manifest.input)),
            "path": shown(photos[index].path),
            "predicted": manifest.classes[summary.predicted[index]],
            "score": summary.scores[index],
        }
        for index in np.argsort(-summary.scores)[:LEAST_TYPICAL_SHOWN]
    ]
    write_report(
        summary.report_path,
        "fit.html",
        summary=summary,
        manifest=manifest,
        calibration=summary.bundle.calibration,
        histogram=figure_uri(_histogram(summary)),
        least_typical=least_typical,
        shown=shown,
    )


def _histogram(summary: FitSummary) -> Figure:
    figure = Figure(figsize=(8, 2.8))
    axes = figure.subplots()
    calibration, test = np.split(summary.scores, [len(summary.dataset.calibration)])
    edges = np.histogram_bin_edges(summary.scores, 40).tolist()
    axes.hist(calibration, edges, color=ACCEPTED_COLOUR, alpha=0.75, label="calibration photos")
    if len(test):
        axes.hist(test, edges, histtype="step", color="#1c2430", label="test photos")
    threshold = summary.bundle.calibration.threshold
    axes.axvline(threshold, color=REJECTED_COLOUR, label=f"γ = {threshold:.5g}")
    axes.set(xlabel="OOD score (rejected from γ up)", ylabel="photos")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def _share(flags: NDArray[np.bool_]) -> float | None:
    return float(flags.mean()) if len(flags) else None
