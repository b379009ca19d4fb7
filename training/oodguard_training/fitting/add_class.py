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

from oodguard import bundle as files
from oodguard.bundle import Bundle
from oodguard.calibration import Calibration, images_needed
from oodguard.errors import UsageError, listing
from oodguard.images import decode
from oodguard.options import Device
from oodguard_training.data import CALIBRATION_SHARE, UNLABELLED, Photo, hold_out, read_photos
from oodguard_training.detectors.base import SummaryDetector
from oodguard_training.detectors.summary import Summary
from oodguard_training.export import EXACT, HALVED, check_graph, checking_batch
from oodguard_training.fitting.guard import JUDGE_PREFIX, Judge, detector_class
from oodguard_training.fitting.head import LinearHead
from oodguard_training.fitting.memory import LEVELLING, Memory
from oodguard_training.fitting.offsets import Allowances, ClassLevels
from oodguard_training.fitting.options import DETECTORS, Folder
from oodguard_training.graphs.editing import cpu_session, tail_of, unchain
from oodguard_training.layout import read_layout
from oodguard_training.networks.trunk import FEATURES, Extractor, Trunk, feature_row
from oodguard_training.progress import say
from oodguard_training.publish import tensor_file, write_calibrated
from oodguard_training.restore import has_weights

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
    files.check_destination(output, overwrite=overwrite)
    recipe = _recipe_of(old)
    manifest, half = old.manifest, bool(old.manifest.provenance.get("half_precision_weights"))
    rate = old.calibration.reject_rate if reject_rate is None else reject_rate
    confidence = old.calibration.confidence
    added, fitted, held = _read_new_photos(Path(data), old, images_needed(rate, confidence), seed)

    judge = Judge(**{**recipe["judge"], "levels": False, "allowances": False})
    graph = onnx.load_from_string(old.read(files.MODEL))
    unchain(graph, JUDGE_PREFIX, feature_row(sum(judge.widths) + recipe["logit_count"]))
    trunk = Trunk(graph, manifest.input, judge.widths, recipe["logit_count"])
    extract = Extractor(trunk, device)
    rows = extract.photos([photo.path for photo in fitted + held], "Extracting features")
    memory = Memory.from_file(old.read(files.FEATURES), judge.widths)
    memory = extend(
        judge, memory, rows, torch.tensor([p.label for p in fitted + held]), len(fitted)
    )
    balance(judge, memory, rate, confidence)

    say("Joining the score to the graph, and checking it against torch")
    samples = checking_batch(np.stack([decode(photo.path, manifest.input) for photo in held[:7]]))
    whole = judge.joined_to(graph, rows, half=half)
    expected = [part.numpy() for part in judge(extract([samples]))]
    contents = {
        files.MODEL: check_graph(whole, trunk.spec, samples, expected, HALVED if half else EXACT),
        files.FEATURES: memory.to_file(),
    }
    if has_weights(old):
        network = {
            k: v for k, v in load(old.read(files.WEIGHTS)).items() if k.startswith("network.")
        }
        contents[files.WEIGHTS] = tensor_file(
            network | judge.state_dict(prefix="judge."), half=half
        )
    logits, scores = _rescore(whole, memory.held_out)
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
        fitted=old.fitted | {digest for p in fitted for digest in (p.digest, *p.copies)},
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
    if files.FEATURES not in manifest.checksums or not (bundle.path / files.FEATURES).exists():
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


def _rescore(whole: onnx.ModelProto, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Run the shipped graph's own nodes from the stored features on."""
    session = cpu_session(tail_of(whole, JUDGE_PREFIX, feature_row(rows.shape[1])))
    logits, scores = session.run(["logits", "score"], {FEATURES: rows.numpy()})
    return torch.from_numpy(logits), torch.from_numpy(scores)
