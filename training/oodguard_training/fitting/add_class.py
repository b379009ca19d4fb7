"""`oodguard add-class`: new classes into a new bundle, with no old photos and no training."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from safetensors.torch import load
from torch import Tensor

from oodguard.bundle import Bundle, files
from oodguard.bundle.writing import check_destination
from oodguard.calibration import Calibration, images_needed
from oodguard.errors import UsageError, listing
from oodguard.options import Device
from oodguard_training.data import (
    CALIBRATION_SHARE,
    UNLABELLED,
    Photo,
    digests_of,
    hold_out,
    read_photos,
)
from oodguard_training.detectors.base import SummaryDetector
from oodguard_training.detectors.summary import Summary
from oodguard_training.fitting.guard import Judge, detector_class
from oodguard_training.fitting.head import LinearHead
from oodguard_training.fitting.joining import JUDGE_PREFIX, SAMPLES, Joined
from oodguard_training.fitting.memory import LEVELLING, Memory
from oodguard_training.fitting.offsets import Allowances, ClassLevels
from oodguard_training.fitting.options import DETECTORS, Folder
from oodguard_training.graphs.editing import unchain
from oodguard_training.layout import read_layout
from oodguard_training.networks.extraction import Extractor
from oodguard_training.networks.trunk import Trunk, feature_row
from oodguard_training.progress import say
from oodguard_training.publish import tensor_file, write_calibrated

FEWEST_FITTED_PER_CLASS = 3


@dataclass(frozen=True)
class Addition:
    """Accuracy and rejection are on held-out photos: the old classes', and the new ones'."""

    bundle: Bundle
    added: list[str]
    fitted_on: int
    held_out: int
    old_accuracy: float | None
    new_accuracy: float | None
    old_rejected: float
    new_rejected: float

    def lines(self) -> list[str]:
        def figures(accuracy: float | None, rejected: float) -> str:
            right = "" if accuracy is None else f"{accuracy:.1%} right, "
            return f"{right}{rejected:.1%} rejected, of the held-out photos"

        return [
            f"Bundle       {self.bundle.path}, with {len(self.bundle.manifest.classes)} classes",
            f"Added        {listing(self.added)}",
            f"Photos       {self.fitted_on} to fit, {self.held_out} to calibrate",
            f"Old classes  {figures(self.old_accuracy, self.old_rejected)}",
            f"New classes  {figures(self.new_accuracy, self.new_rejected)}",
            f"Threshold    {self.bundle.calibration.threshold:.6g}",
        ]


@torch.no_grad()
def add_class(
    bundle: Folder,
    data: Folder,
    output: Folder,
    *,
    reject_rate: float | None = None,
    device: Device = "auto",
    overwrite: bool = False,
    seed: int = 0,
) -> Addition:
    """Add the classes in `data` (class/image, or one class's images) to a copy of `bundle`."""
    old, output = Bundle.open(bundle), Path(output)
    check_destination(output, overwrite=overwrite)
    recipe = _recipe_of(old)
    manifest, half = old.manifest, bool(old.manifest.provenance.get("half_precision_weights"))
    rate = old.calibration.reject_rate if reject_rate is None else reject_rate
    confidence = old.calibration.confidence
    added, fitted, held = _read_new_photos(Path(data), old, images_needed(rate, confidence), seed)

    judge = Judge(**{**recipe["judge"], "levels": False, "allowances": False})
    row = feature_row(sum(judge.widths) + recipe["logit_count"])
    trunk = Trunk(
        _trunk_of(old, files.MODEL, row), manifest.input, judge.widths, recipe["logit_count"]
    )
    # An integer graph is for CPUs, and there are few photos.
    integer = "int8" in str(manifest.provenance.get("shortcuts"))
    extract = Extractor(trunk, "cpu" if integer else device)
    rows = extract.photos(fitted + held, "Extracting features")
    memory = Memory.from_file(old.read(files.FEATURES), judge.widths)
    memory = extend(
        judge, memory, rows, torch.tensor([p.label for p in fitted + held]), len(fitted)
    )
    balance(judge, memory, rate, confidence)

    say("Joining the score to the graph, and checking it against torch")
    samples = np.stack([photo.read(manifest.input) for photo in held[:SAMPLES]])
    half_trunk = _trunk_of(old, files.CUDA_HALF, row) if old.has(files.CUDA_HALF) else None
    joined = Joined(extract, half_trunk, judge, samples, half=half)
    contents = {**joined.files, files.FEATURES: memory.to_file()}
    if old.has(files.WEIGHTS):
        network = {
            k: v for k, v in load(old.read(files.WEIGHTS)).items() if k.startswith("network.")
        }
        contents[files.WEIGHTS] = tensor_file(
            network | judge.state_dict(prefix="judge."), half=half
        )
    logits, scores = map(torch.from_numpy, joined.score(memory.held_out))
    groups = memory.held_out_groups
    calibration = Calibration.at_rate(scores[groups == 0], rate, confidence)
    earlier = manifest.provenance.get("added_classes")
    written = write_calibrated(
        output,
        contents,
        calibration,
        classes=[*manifest.classes, *added],
        spec=manifest.input,
        method=manifest.method,
        logits=None,
        samples=samples,
        fitted=old.fitted | digests_of(fitted),
        architecture={"builder": "features", "arguments": {**recipe, "judge": judge.recipe()}},
        provenance={
            **manifest.provenance,
            "command": "add-class",
            "added_classes": [*(earlier if isinstance(earlier, list) else []), *added],
            "parent_digest": old.digest,
        },
        overwrite=overwrite,
    )

    def accuracy(chosen: Tensor) -> float | None:
        right = (logits.argmax(1) == memory.held_out_labels)[
            chosen & (memory.held_out_labels != UNLABELLED)
        ]
        return float(right.float().mean()) if len(right) else None

    new = groups == groups.max()
    before, rejected = (
        (groups != LEVELLING) & ~new,
        (scores.double() >= calibration.threshold).float(),
    )
    shares = (float(rejected[chosen].mean()) for chosen in (before, new))
    return Addition(
        written, added, len(fitted), len(held), accuracy(before), accuracy(new), *shares
    )


def extend(judge: Judge, memory: Memory, rows: Tensor, labels: Tensor, fitted: int) -> Memory:
    """Refit `judge` with the first `fitted` rows as new classes, and hold the rest out."""
    assert isinstance(judge.detector, SummaryDetector)
    new = Summary.of(judge.layers(rows[:fitted]), labels[:fitted])
    summary, group = memory.summary.with_classes(new), int(memory.class_groups.max()) + 1
    judge.head = LinearHead().fit_generative(summary)
    judge.detector.keep(**memory.detector_state).refit(summary)
    return replace(
        memory,
        summary=summary,
        held_out=torch.cat([memory.held_out, rows[fitted:]]),
        held_out_labels=torch.cat(
            [memory.held_out_labels, labels[fitted:] + len(memory.class_groups)]
        ),
        held_out_groups=torch.cat(
            [memory.held_out_groups, torch.full((len(rows) - fitted,), group)]
        ),
        class_groups=torch.cat(
            [memory.class_groups, torch.full_like(new.gaussians.counts, group).long()]
        ),
    )


def balance(judge: Judge, memory: Memory, rate: float, confidence: float | None) -> None:
    """Shift the score so that one γ keeps the rate for the first classes and each addition."""
    judge.levels = judge.allowances = None
    logits, scores, _ = judge(memory.held_out)
    if (levelling := memory.held_out_groups == LEVELLING).any():
        judge.levels = ClassLevels()
        judge.levels.fit(scores[levelling], logits[levelling], rate)
        scores = judge.levels(scores, logits)
    judge.allowances = Allowances()
    judge.allowances.fit(
        scores, logits, memory.held_out_groups, memory.class_groups, rate, confidence
    )


def _recipe_of(bundle: Bundle) -> dict[str, Any]:
    manifest = bundle.manifest
    able = [name for name in DETECTORS if issubclass(detector_class(name), SummaryDetector)]
    if manifest.architecture is None or manifest.method not in able:
        raise UsageError(
            f"The method {manifest.method} would need the old photos to take a new class. "
            f"These detectors do not: {', '.join(able)}."
        )
    if not bundle.has(files.FEATURES):
        raise UsageError(
            f"The bundle {manifest.name} holds serving files only, and add-class needs its "
            f"{files.FEATURES}. Fit it again without --serving-only."
        )
    return manifest.architecture.arguments


def _read_new_photos(
    data: Path, old: Bundle, fewest_held: int, seed: int
) -> tuple[list[str], list[Photo], list[Photo]]:
    entries, strays = read_layout(data)
    found = read_photos([e for e in entries if e.split != "test"], strays, old.manifest.input)
    photos = found.train + found.calibration
    if known := sorted(set(found.classes) & set(old.manifest.classes)):
        raise UsageError(f"The bundle already has these classes: {listing(known)}.")
    if seen := [str(photo.path) for photo in photos if photo.digest in old.fitted]:
        raise UsageError(
            f"The bundle was fitted on these photos, in its old classes: {listing(seen)}."
        )
    fewest_fitted = FEWEST_FITTED_PER_CLASS * max(1, len(found.classes))
    if len(photos) < fewest_fitted + fewest_held:
        raise UsageError(
            f"Too few images: {data} has {len(photos)} distinct readable ones, and at least "
            f"{fewest_fitted + fewest_held} are needed ({fewest_fitted} to fit on, and "
            f"{fewest_held} to keep the reject rate; a higher --reject-rate needs fewer)."
        )
    count = max(fewest_held, math.ceil(CALIBRATION_SHARE * len(photos)))
    return found.classes, *hold_out(photos, count, seed)


def _trunk_of(bundle: Bundle, file: str, row: onnx.ValueInfoProto) -> onnx.ModelProto:
    graph = onnx.load_from_string(bundle.read(file))
    unchain(graph, JUDGE_PREFIX, row)
    return graph
