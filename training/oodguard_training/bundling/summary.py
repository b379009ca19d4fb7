"""What `fit` or `train` found on photos that it was not fitted on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from oodguard.bundle import Bundle
from oodguard.calibration.held_out import UNLABELLED, HeldOut
from oodguard.calibration.outliers import BLANK, MOST_BLANK_ACCEPTED, describe_accepted
from oodguard.errors import listing
from oodguard_training.data.dataset import Dataset
from oodguard_training.data.photos import Finding, Photo, labels_of, short_name
from oodguard_training.detectors.base import Selection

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
class Summary:
    bundle: Bundle
    dataset: Dataset
    calibrated: HeldOut
    tested: HeldOut | None
    outliers_accepted: dict[str, float]
    selection: Selection | None = None
    proven: tuple[int, float] | None = None
    """A radius in levels, and the share of held-back outliers proven rejected within it."""

    @property
    def report_path(self) -> Path:
        return beside(self.bundle, "report.html")

    @property
    def audit_path(self) -> Path:
        return beside(self.bundle, "audit.csv")

    @property
    def held_out(self) -> list[Photo]:
        """The calibration photos, then the test ones. The arrays below follow this order."""
        return self.dataset.calibration + self.dataset.test

    @cached_property
    def labels(self) -> NDArray[np.intp]:
        return labels_of(self.held_out)

    @cached_property
    def predicted(self) -> NDArray[np.intp]:
        return np.concatenate([part.logits.argmax(1) for part in self._parts])

    @cached_property
    def scores(self) -> NDArray[np.float64]:
        return np.concatenate([part.scores for part in self._parts], dtype=np.float64)

    @property
    def shortcuts(self) -> str:
        """The lossy steps that make the graph faster."""
        taken = self.bundle.manifest.provenance.get("shortcuts")
        return " and ".join(map(str, taken)) if isinstance(taken, list) else ""

    @property
    def accuracy_split(self) -> str:
        return "test" if self.tested else "calibration"

    @property
    def accuracy(self) -> float | None:
        """On the test split if there is one, else on the calibration photos that have a class."""
        if len(self.dataset.classes) < 2:
            return None
        photos = self.tested or self.calibrated
        return share((photos.logits.argmax(1) == photos.labels)[photos.labels != UNLABELLED])

    @property
    def test_reject_rate(self) -> float | None:
        return share(self.scores[len(self.dataset.calibration) :] >= self._threshold)

    def class_rows(self) -> list[ClassRow]:
        classes, labels = self.dataset.classes, self.labels
        fitted = labels_of(self.dataset.train)
        trained_on = np.bincount(fitted[fitted != UNLABELLED], minlength=len(classes))
        grouped, rows = np.where(labels == UNLABELLED, self.predicted, labels), []
        calibration = self.bundle.calibration
        for label, name in enumerate(classes):
            rejected = self.scores[grouped == label] >= self._threshold
            if not trained_on[label] and not len(rejected):
                continue
            surprise = bdtrc(rejected.sum() - 1, len(rejected), calibration.reject_rate)
            right = self.predicted[labels == label] == label
            rows.append(
                ClassRow(
                    name,
                    trained_on=int(trained_on[label]),
                    held_out=len(rejected),
                    accuracy=share(right) if len(classes) > 1 else None,
                    reject_rate=share(rejected),
                    over_rejected=bool(surprise < SURPRISE_LEVEL) and not calibration.groups,
                )
            )
        return rows

    def rate_in_words(self) -> str:
        calibration = self.bundle.calibration
        low, high = calibration.interval()
        rate = f"{calibration.reject_rate * 100:g}% of photos like these"
        if calibration.groups is None:
            return f"{rate} (true rate {low:.1%} to {high:.1%})"
        how = "cross-validated over" if self.dataset.is_cross_validated else "from"
        return (
            f"about {rate} (approximate, {how} {calibration.groups} groups: true rate {low:.1%} "
            f"to {high:.1%})"
        )

    def errors_in_words(self) -> str | None:
        errors = self.bundle.calibration.errors
        uncertain = errors.uncertain_share(self._threshold)
        if errors.max_error is None or uncertain is None:
            return None
        return (
            f"{uncertain:.0%} of accepted photos, those under confidence "
            f"{errors.min_confidence:.4g}; of the rest, at most {errors.max_error * 100:g}% are "
            "wrong"
        )

    def to_fix(self) -> list[str]:
        dataset, advice = self.dataset, []
        if conflicts := dataset.found("label conflict"):
            named = [f"{short_name(each.path)}: {each.reason}" for each in conflicts]
            advice.append(f"Some photos are under two labels. {listing(named, 5)}")
        if shared := dataset.found("shares a group"):
            advice.append(
                f"{len(shared)} val photos belong with training photos, as a burst does, so they "
                "could not set γ as they were."
            )
        advice += [
            f"{row.reject_rate:.0%} of {row.name} is rejected: give it more photos, or fit with "
            "--per-class."
            for row in self.class_rows()
            if row.over_rejected
        ]
        if bare := sorted(set(dataset.classes) - {p.entry.class_name for p in dataset.train}):
            advice.append(
                f"{len(bare)} of the classifier's classes have no photos, so γ promises nothing "
                f"for them, and most detectors reject them: {listing(bare, 5)}."
            )
        if self.outliers_accepted[BLANK] > MOST_BLANK_ACCEPTED:
            advice.append("Blank frames get through, so unrelated photos will too.")
        rejected, high = self.test_reject_rate, self.bundle.calibration.interval()[1]
        count = len(dataset.test)
        if rejected and bdtrc(round(rejected * count) - 1, count, high) < SURPRISE_LEVEL:
            advice.append(
                f"{rejected:.0%} of the test photos are rejected, which is more than promised: "
                "they differ from the calibration photos."
            )
        return advice

    def lines(self) -> list[str]:
        dataset, photos = self.dataset, {*self.dataset.train, *self.dataset.calibration}
        groups, rejected = len({photo.group for photo in photos}), self.test_reject_rate
        chosen = f": {self.selection.chosen}" if self.selection else ""
        accuracy = self.accuracy
        rows = [
            ("Bundle", str(self.bundle.path)),
            (
                "Photos",
                f"{len(dataset.train)} to fit, {len(dataset.calibration)} to calibrate, "
                f"{len(dataset.test)} to test; classes: {len(dataset.classes)}",
            ),
            ("Groups", groups < len(photos) and f"{groups}, each on one side of every split"),
            *set_aside_rows(dataset.findings),
            ("Input", self.bundle.manifest.provenance.get("preprocessing")),
            ("Detector", f"{self.bundle.manifest.method}{chosen}"),
            ("Shortcuts", self.shortcuts or "none"),
            ("Threshold", f"{self._threshold:.6g}, to reject {self.rate_in_words()}"),
            ("Lets in", describe_accepted(self.outliers_accepted)),
            (
                "Proven",
                self.proven
                and "within {}/255, {:.0%} of your outliers stay rejected".format(*self.proven),
            ),
            ("Uncertain", self.errors_in_words()),
            (
                "Accuracy",
                accuracy is not None and f"{accuracy:.1%} on the {self.accuracy_split} photos",
            ),
            ("Rejected", rejected is not None and f"{rejected:.1%} of the test photos"),
            *(("To fix", advice) for advice in self.to_fix()),
            ("Audit", dataset.findings and str(self.audit_path)),
            ("Report", str(self.report_path)),
        ]
        return aligned(rows)

    @property
    def _parts(self) -> list[HeldOut]:
        return [self.calibrated, *filter(None, [self.tested])]

    @property
    def _threshold(self) -> float:
        return self.bundle.calibration.threshold


def beside(bundle: Bundle, suffix: str) -> Path:
    return bundle.path.with_name(f"{bundle.path.name}.{suffix}")


def set_aside_rows(findings: Sequence[Finding]) -> list[tuple[str, object]]:
    counts = Counter(finding.kind for finding in findings)
    copies = counts["copy"] + counts["label conflict"]
    return [
        ("Left out", f"{counts['unusable']} unusable, {copies} copies"),
        ("Set aside", f"{counts['junk']} junk, {counts['wrong label']} probable wrong labels"),
    ]


def aligned(rows: Sequence[tuple[str, object]]) -> list[str]:
    """Lines for a terminal, less the rows with nothing to say."""
    return [f"{title:12} {text}" for title, text in rows if text]


def share(flags: NDArray[np.bool_]) -> float | None:
    return float(flags.mean()) if len(flags) else None
