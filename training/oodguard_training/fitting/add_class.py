"""`oodguard add-class`: new classes into a new bundle, with no old photos and no training."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from oodguard.bundle import Bundle, files
from oodguard.bundle.writing import check_destination
from oodguard.calibration import Calibration, images_needed
from oodguard.calibration.embeddings import Bank
from oodguard.calibration.error_bound import ErrorBound, answers_of
from oodguard.calibration.groups import position_in_group
from oodguard.calibration.neighbours import Indices
from oodguard.calibration.outliers import LEFT_OUT, OUTLIERS, check_change, describe_accepted
from oodguard.calibration.taught import TAUGHT_SHARE
from oodguard.errors import UsageError, listing
from oodguard.guard import Guard
from oodguard.images import Pixels
from oodguard.runtime.engine import Engine, Floats
from oodguard.teaching.teacher import example_embeddings
from oodguard_training.bundling.draft import SAMPLES, Draft
from oodguard_training.bundling.report import write_findings
from oodguard_training.bundling.run import write_checked
from oodguard_training.bundling.summary import aligned, beside, set_aside_rows
from oodguard_training.data.audit import related
from oodguard_training.data.dataset import read_dataset
from oodguard_training.data.loading import run_graph
from oodguard_training.data.photos import (
    Finding,
    Photo,
    digests_of,
    labels_of,
    pixel_batches,
    pixels_of,
    short_name,
)
from oodguard_training.data.sources import refuse_namesakes
from oodguard_training.data.splits import group_folds
from oodguard_training.export.editing import chain
from oodguard_training.export.guard import EXACT, OUTPUTS, as_outputs, check_graph, checking_batch
from oodguard_training.export.tracing import trace_plain
from oodguard_training.fitting.config import AddClassConfig
from oodguard_training.fitting.incremental import IncrementalState
from oodguard_training.fitting.lessons import keep_lessons
from oodguard_training.fitting.new_classes import FOLDS, find_junk, fit_new_classes
from oodguard_training.fitting.rescoring import answers_after, not_taken_by, scores_after
from oodguard_training.guards.added_classes import AddedClasses
from oodguard_training.guards.weights import read_weights, weights_file
from oodguard_training.options import Folder
from oodguard_training.progress import say

FEWEST_PHOTOS_PER_CLASS, FEWEST_GROUPS_PER_CLASS = 10, 3
DEFAULTS = AddClassConfig()


@dataclass(frozen=True)
class Addition:
    """The figures are cross-validated."""

    bundle: Bundle
    added: list[str]
    fitted_on: int
    findings: list[Finding]
    old_relabelled: float
    new_accuracy: float
    new_rejected: float
    outliers_accepted: dict[str, float]
    dropped_examples: list[str]
    """The ids of the taught examples that a new class accepts."""

    def lines(self) -> list[str]:
        bundle, dropped = self.bundle, listing(self.dropped_examples, 10)
        return aligned(
            [
                ("Bundle", f"{bundle.path}, with {len(bundle.manifest.classes)} classes"),
                ("Added", listing(self.added)),
                ("Photos", f"{self.fitted_on}"),
                *set_aside_rows(self.findings),
                (
                    "Old classes",
                    f"{self.old_relabelled:.1%} take a new label; the rest keep theirs",
                ),
                (
                    "New classes",
                    f"about {self.new_accuracy:.1%} right and {self.new_rejected:.1%} rejected, by "
                    "cross-validation",
                ),
                ("Untaught", dropped and f"{dropped}: these examples are of a new class"),
                ("Threshold", f"{bundle.calibration.threshold:.6g}"),
                (
                    "Lets in",
                    describe_accepted(self.outliers_accepted),
                ),
                ("Audit", self.findings and str(beside(bundle, "audit.csv"))),
            ]
        )


@torch.no_grad()
def add_class(
    bundle: Folder, data: Folder, output: Folder, config: AddClassConfig = DEFAULTS
) -> Addition:
    """Add the classes in `data` (class/image, or one class's images) to a copy of `bundle`."""
    old, output = Bundle.open(bundle), Path(output)
    check_destination(output, overwrite=config.overwrite)
    arguments, manifest = _architecture_of(old), old.manifest
    standing = old.calibration.untaught()
    rate = standing.reject_rate if config.reject_rate is None else config.reject_rate
    calibration = Calibration.at_rate(standing.scores, rate, standing.confidence, standing.groups)
    dataset = read_dataset(Path(data), manifest.input, case_sensitive=config.case_sensitive)
    added, photos = dataset.classes, dataset.train + dataset.calibration
    if not config.case_sensitive:
        refuse_namesakes({*added, *manifest.classes}, among=added)
    _check_photos(added, photos, old, images_needed(rate, standing.confidence))

    guard = Guard(old, config.device)
    outputs = run_graph(guard.engine, pixel_batches(photos, manifest.input, "Extracting features"))
    labels = labels_of(photos)
    groups = related(photos, outputs["embedding"]) if config.groups else np.arange(len(photos))
    _check_groups(added, labels, groups)
    junk = find_junk(outputs["embedding"], labels, groups) & (not config.keep_all)
    findings = dataset.findings + [
        Finding(photos[at].entry, "junk", "It is far from its class.")
        for at in np.flatnonzero(junk)
    ]
    photos, labels, groups = (
        [photos[at] for at in np.flatnonzero(~junk)],
        labels[~junk],
        groups[~junk],
    )
    points, logits, scores = (outputs[name][~junk] for name in ("embedding", "logits", "score"))

    state = IncrementalState.from_file(old.read(files.FEATURES), points.shape[1])
    # Lessons will take their share of the new classes' reject rate too.
    own = replace(
        calibration, reject_rate=rate * (1 - TAUGHT_SHARE * bool(old.calibration.lessons))
    )
    bank = torch.from_numpy(state.bank.points)
    new = fit_new_classes(bank, points, labels, groups, torch.from_numpy(scores), own)
    logits = np.hstack([logits, logits.max(1, keepdims=True) + new.log_odds.numpy()])
    labels = labels + len(manifest.classes)
    independent = position_in_group(groups) == 0
    folds = group_folds(labels, groups, FOLDS)
    answers, held_out = standing.errors.answers[:0], state.held_out
    # The new classes' answers alone would not speak for the old ones.
    if held_out and len(held_out.answer_rows):
        answered = held_out.points[held_out.answer_rows].astype(np.float32)
        answers = np.append(
            answers_after(standing.errors.answers, answered, new.module),
            answers_of(logits, new.scores.numpy(), labels)[independent],
        )
        held_out = held_out.with_answers(points[independent], folds[independent])
    max_error = standing.errors.max_error if config.max_error is None else config.max_error
    calibration = calibration.with_errors(ErrorBound(answers, max_error))

    say("Joining the new classes to the graph, and checking it against torch")
    samples = pixels_of(photos[:SAMPLES], manifest.input)
    contents = _graphs(old, new.module, checking_batch(samples))
    grown = state.bank.joined(Bank(points, labels, folds))
    contents[files.FEATURES] = replace(state, bank=grown, held_out=held_out).to_file()
    additions = arguments.get("additions", 0)
    if old.has(files.WEIGHTS):
        weights = read_weights(old) | new.module.state_dict(prefix=f"additions.{additions}.")
        contents[files.WEIGHTS] = weights_file(weights, half=False)

    references = {LEFT_OUT: guard.outliers.scores.get(LEFT_OUT, scores[:0])}
    if OUTLIERS in guard.outliers.scores:
        references[OUTLIERS] = scores_after(
            guard.outliers.scores[OUTLIERS], state.outliers, new.module
        )
    examples = example_embeddings(old.calibration)
    still_foreign = not_taken_by(new.module, examples, calibration.threshold)
    earlier = manifest.provenance.get("added_classes")
    draft = Draft(
        contents,
        [*manifest.classes, *added],
        manifest.input,
        manifest.method,
        architecture={
            "builder": "features",
            "arguments": {**arguments, "additions": additions + 1},
        },
        provenance={
            **manifest.provenance,
            "command": "add-class",
            "added_classes": [*(earlier if isinstance(earlier, list) else []), *added],
            "parent_digest": old.digest,
        },
        fitted={*old.fitted, *digests_of(photos)},
        samples=samples,
        outlier_scores=references,
        teach=partial(keep_lessons, old.calibration, still_foreign) if examples else None,
    )

    def check(accepted: Mapping[str, float]) -> None:
        cause = "the new photos are of that kind, or too varied to be a class"
        suspects = [short_name(photos[at].path) for at in new.scores.argsort(descending=True)[:10]]
        before = guard.outliers.accepted_by(old.calibration.with_rate(rate, standing.confidence))
        check_change(before, accepted, cause, suspects)

    counts = _class_counts(old, state, logits)
    written, accepted = write_checked(draft, calibration, counts, check, output, config)
    write_findings(beside(written, "audit.csv"), findings)
    accuracy = float(np.mean(logits.argmax(1) == labels))
    rejected = float((new.scores >= calibration.threshold).float().mean())
    if (taught := written.calibration.taught) and len(answers):
        new_scores = taught.combined(taught.answers)[-independent.sum() :]
        rejected = float(np.mean(new_scores >= written.calibration.threshold))
    figures = (new.old_relabelled, accuracy, rejected, accepted)
    dropped = [example for example in examples if example not in still_foreign]
    return Addition(written, added, len(photos), findings, *figures, dropped)


def _architecture_of(bundle: Bundle) -> dict[str, Any]:
    manifest = bundle.manifest
    if files.CERTIFIED in manifest.checksums:
        raise UsageError(
            f"The bundle {manifest.name} is hardened, and its certified detector would reject a "
            "new class. Add the class to the bundle that it was made from, and harden that."
        )
    if manifest.architecture is None or not bundle.has(files.FEATURES):
        raise UsageError(
            f"The bundle {manifest.name} has no {files.FEATURES}, so it would need the old photos "
            "to take a new class. `fit` writes that file, unless it is given --serving-only or a "
            "detector that takes a gradient step."
        )
    return manifest.architecture.arguments


def _check_photos(added: list[str], photos: list[Photo], old: Bundle, fewest: int) -> None:
    if known := sorted(set(added) & set(old.manifest.classes)):
        raise UsageError(f"The bundle already has these classes: {listing(known)}.")
    if seen := [str(photo.path) for photo in photos if photo.digest in old.fitted]:
        raise UsageError(
            f"The bundle was fitted on these photos, in its old classes: {listing(seen)}."
        )
    counts = Counter(added[photo.label] for photo in photos)
    least = FEWEST_PHOTOS_PER_CLASS if len(added) > 1 else max(FEWEST_PHOTOS_PER_CLASS, fewest)
    if small := [f"{name} has {counts[name]}" for name in added if counts[name] < least]:
        raise UsageError(
            f"Too few images: {listing(small)} distinct readable ones, and at least {least} are "
            "needed for a class."
        )
    if len(photos) < fewest:
        raise UsageError(
            f"Too few images: there are {len(photos)} distinct readable ones, and at least "
            f"{fewest} are needed to keep the reject rate; a higher --reject-rate needs fewer."
        )


def _check_groups(added: list[str], labels: Indices, groups: Indices) -> None:
    counts = {name: len(set(groups[labels == label])) for label, name in enumerate(added)}
    if small := [f"{name} has {n}" for name, n in counts.items() if n < FEWEST_GROUPS_PER_CLASS]:
        raise UsageError(
            f"Too few groups: {listing(small)}, where photos of one burst or subfolder count as "
            f"one, and {FEWEST_GROUPS_PER_CLASS} are needed. Pass --no-groups if the photos are "
            "independent."
        )


def _graphs(old: Bundle, module: AddedClasses, samples: Pixels) -> dict[str, bytes]:
    """The old graphs, whole, each followed by the new classes."""
    spec = old.manifest.input
    outputs = Engine(old.read(files.MODEL), spec, "cpu").outputs(samples)
    before = [torch.from_numpy(outputs[name]) for name in OUTPUTS]
    tail = trace_plain(
        module,
        {f"old_{name}": each[:2].clone() for name, each in zip(OUTPUTS, before, strict=True)},
        OUTPUTS,
    )

    def extended(file: str) -> onnx.ModelProto:
        return chain(onnx.load_from_string(old.read(file)), tail, OUTPUTS)

    graphs = {
        files.MODEL: check_graph(
            extended(files.MODEL), spec, samples, as_outputs(module(*before)), EXACT
        )
    }
    if old.has(files.CUDA_HALF):
        graphs[files.CUDA_HALF] = extended(files.CUDA_HALF).SerializeToString()
    return graphs


def _class_counts(old: Bundle, state: IncrementalState, logits: Floats) -> list[int]:
    """The mix to expect: the new classes in the proportion that their photos have to the old."""
    counts, share = old.manifest.calibration.class_counts, 1.0
    if counts is None:
        counts = np.bincount(state.bank.labels).tolist()
    else:
        share = min(1.0, sum(counts) / max(len(old.fitted), 1))
    predicted = np.bincount(logits.argmax(1), minlength=logits.shape[1])
    return [*counts, *np.ceil(share * predicted[len(counts) :]).astype(int).tolist()]
