"""The last step of every job: calibrate a draft, check both sides of γ, write the bundle."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from oodguard.bundle import Bundle, files
from oodguard.bundle.files import array_file, checksum
from oodguard.bundle.manifest import CalibrationRecord, Manifest, format_version
from oodguard.bundle.writing import calibration_files, write_bundle
from oodguard.calibration import Calibration
from oodguard.calibration.held_out import HeldOut
from oodguard.calibration.outliers import ReferenceOutliers, check_first
from oodguard.runtime.engine import Engine
from oodguard.teaching.sources import teacher_from
from oodguard.text import printable
from oodguard_training.bundling.draft import Draft, Outputs, Scorer
from oodguard_training.bundling.probes import measure_consistency
from oodguard_training.bundling.report import write_reports
from oodguard_training.bundling.summary import Summary
from oodguard_training.bundling.variants import nearest_threshold, offer_variants
from oodguard_training.data.audit.junk import BLANK_CONTRAST
from oodguard_training.data.dataset import Dataset
from oodguard_training.data.loading import run_spread
from oodguard_training.data.photos import Photo, groups_of, labels_of, short_name
from oodguard_training.detectors.base import Selection
from oodguard_training.options import BundleConfig, JobConfig

LIBRARIES = ("oodguard", "torch", "timm", "pillow")

Check = Callable[[Mapping[str, float]], None]
"""Raises if these shares of the reference outliers are too many to accept."""


def held_out(photos: Sequence[Photo], outputs: Outputs) -> HeldOut:
    names = [short_name(photo.path) for photo in photos]
    labels, groups, points = labels_of(photos), groups_of(photos), outputs.get("embedding")
    return HeldOut(names, outputs["logits"], outputs["score"], labels, groups, points)


def finish(
    draft: Draft,
    dataset: Dataset,
    held: HeldOut,
    score: Scorer,
    output: Path,
    config: BundleConfig,
    selection: Selection | None = None,
) -> Summary:
    """Calibrate on `held`, the data's calibration photos, and write the bundle and its reports."""
    calibration, counts = held.calibrate(config.reject_rate, config.confidence, config.max_error)

    def check(accepted: Mapping[str, float]) -> None:
        photos = sorted({*dataset.train, *dataset.calibration}, key=lambda photo: photo.contrast)
        if blank := [short_name(p.path) for p in photos if p.contrast < BLANK_CONTRAST]:
            check_first(accepted, f"{len(blank)} of the photos are all but blank", blank)
        elif draft.rejects_far_outliers:
            cause = (
                "junk among the photos has raised γ, or the network cannot tell them from blanks"
            )
            check_first(accepted, cause, held.least_typical())

    draft = replace(draft, provenance={**draft.provenance, "seed": config.seed})
    at_risk = nearest_threshold(dataset.calibration, held.scores, calibration)
    bundle, accepted = write_checked(draft, calibration, counts, check, output, config, at_risk)
    tested = held_out(dataset.test, score(dataset.test, "Testing")) if dataset.test else None
    held, tested = held.under(bundle.calibration), tested and tested.under(bundle.calibration)
    summary = Summary(bundle, dataset, held, tested, accepted, selection)
    write_reports(summary)
    return summary


def write_checked(
    draft: Draft,
    calibration: Calibration,
    class_counts: list[int],
    check: Check,
    output: Path,
    config: JobConfig,
    at_risk: Sequence[Photo] = (),
) -> tuple[Bundle, dict[str, float]]:
    """Also return the share of each kind of reference outlier that γ lets in.

    Lossy variants of the graph are measured on the photos `at_risk`.
    """
    engine = Engine(draft.files[files.MODEL], draft.spec, "cpu")
    outliers = ReferenceOutliers.of_frames(
        lambda pixels: run_spread(engine, pixels)["score"], draft.spec, **draft.outlier_scores
    )
    if draft.teach:
        features = draft.files[files.FEATURES]
        calibration = draft.teach(teacher_from(features, engine, draft.spec, outliers, calibration))
    accepted = outliers.accepted_by(calibration)
    if not config.force:
        check(accepted)
    consistency = measure_consistency(
        engine, draft.spec, calibration.untaught_scores, draft.samples
    )
    offer = offer_variants(draft, engine, calibration, at_risk, config)
    left_out = {*draft.left_out, *offer.refused}
    contents = {
        **{name: content for name, content in draft.files.items() if name not in left_out},
        **calibration_files(calibration),
        files.PROBES: array_file(consistency.pixels),
        files.OUTLIER_SCORES: array_file(outliers.to_array()),
        files.FITTED: array_file(np.unique(np.fromiter(draft.fitted, np.uint64))),
    }
    manifest = Manifest(
        format_version=format_version(calibration),
        name=printable(output.resolve().name),
        classes=list(draft.classes),
        input=draft.spec,
        method=draft.method,
        calibration=CalibrationRecord.of(calibration, class_counts),
        score_tolerance=max([consistency.tolerance, *offer.tolerances.values()]),
        probes=consistency.probes,
        cuda_variants=[files.CUDA_HALF] if files.CUDA_HALF in contents else [],
        cpu_variants=offer.cpu_variants,
        checksums={name: checksum(content) for name, content in contents.items()},
        architecture=json.loads(json.dumps(draft.architecture)),
        provenance={
            **draft.provenance,
            "variant_tolerances": {**offer.tolerances},
            "versions": {name: version(name) for name in LIBRARIES},
        },
    )
    return write_bundle(output, manifest, contents, overwrite=config.overwrite), accepted
