"""The HTML report of a fit or a training run, and the CSV of the files that it set aside."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oodguard.calibration.held_out import UNLABELLED
from oodguard.calibration.outliers import describe_accepted
from oodguard.images import decode
from oodguard.sources import shown_path
from oodguard.text import printable, spreadsheet_safe
from oodguard.thumbnails import thumbnail_uri
from oodguard_training.bundling.summary import Summary
from oodguard_training.data.photos import Finding
from oodguard_training.reporting import (
    ACCEPTED_COLOUR,
    REJECTED_COLOUR,
    figure_uri,
    write_report,
)

MOST_SHOWN, LEAST_TYPICAL_SHOWN, MOST_LISTED = 48, 18, 200
MOST_CLASSES_IN_MATRIX = 20


def write_reports(summary: Summary) -> None:
    dataset, manifest = summary.dataset, summary.bundle.manifest
    write_findings(summary.audit_path, dataset.findings)

    def shown(path: Path) -> Path:
        inside = (path := shown_path(path)).is_relative_to(dataset.root)
        return path.relative_to(dataset.root) if inside else Path(*path.parts[-2:])

    def tile(path: Path, caption: str, *, alert: bool) -> dict[str, Any]:
        uri = thumbnail_uri(decode(path, manifest.input))
        return {"uri": uri, "path": shown(path), "caption": caption, "alert": alert}

    classes, threshold = dataset.classes, summary.bundle.calibration.threshold
    mislabelled = {finding.path for finding in dataset.found("wrong label")}
    write_report(
        summary.report_path,
        "fit.html",
        summary=summary,
        manifest=manifest,
        calibration=summary.bundle.calibration,
        lets_in=describe_accepted(summary.outliers_accepted),
        histogram=_histogram_uri(summary),
        confusion=_confusion(summary),
        junk=[tile(f.path, f.reason, alert=False) for f in dataset.found("junk")[:MOST_SHOWN]],
        disagreements=[
            tile(
                each.photo.path,
                f"In {classes[each.photo.label]}, looks like {classes[each.predicted]}.",
                alert=each.photo.path in mislabelled,
            )
            for each in dataset.disagreements[:MOST_SHOWN]
        ],
        least_typical=[
            tile(
                summary.held_out[at].path,
                f"{summary.scores[at]:.4g}, taken for {classes[summary.predicted[at]]}.",
                alert=summary.scores[at] >= threshold,
            )
            for at in np.argsort(-summary.scores)[:LEAST_TYPICAL_SHOWN]
        ],
        shown=shown,
        most_listed=MOST_LISTED,
    )


def write_findings(path: Path, findings: Sequence[Finding]) -> None:
    # With a byte-order mark, or a spreadsheet would garble names that are not ASCII.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "finding", "reason"])
        for each in findings:
            cells = (shown_path(each.path), each.entry.class_name, each.kind, each.reason)
            writer.writerow([spreadsheet_safe(printable(cell)) for cell in cells])


def _confusion(summary: Summary) -> tuple[list[str], list[list[int]]]:
    """The classes shown, and their counts by folder and prediction. Of many, the most confused."""
    known = summary.labels != UNLABELLED
    labels, predicted, classes = (
        summary.labels[known],
        summary.predicted[known],
        summary.dataset.classes,
    )
    wrong = labels != predicted
    errors = np.bincount(np.concatenate([labels[wrong], predicted[wrong]]), minlength=len(classes))
    kept = np.sort(np.argsort(-errors, kind="stable")[:MOST_CLASSES_IN_MATRIX])
    counts = (labels == kept[:, None]).astype(int) @ (predicted[:, None] == kept)
    return [classes[label] for label in kept], counts.tolist()


def _histogram_uri(summary: Summary) -> str:
    from matplotlib.figure import Figure  # slow to import, and `add-class` draws nothing

    figure = Figure(figsize=(6, 2.6))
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
    return figure_uri(figure)
