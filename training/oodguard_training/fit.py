"""`oodguard fit`: from a folder of photos to a calibrated bundle and its report."""

import os
from pathlib import Path

import torch

from oodguard.bundle import check_destination
from oodguard.errors import UsageError
from oodguard.images import InputSpec
from oodguard.options import DEFAULT_REJECT_RATE, Device
from oodguard_training.backbone import Backbone, extract_features
from oodguard_training.data import read_dataset
from oodguard_training.feature_guard import FeatureGuard
from oodguard_training.fit_report import FitSummary, summarise, write_fit_report
from oodguard_training.loading import pixel_batches
from oodguard_training.presets import PRESETS, PresetName
from oodguard_training.progress import say
from oodguard_training.publish import publish
from oodguard_training.tensors import torch_device


def fit_folder(
    data: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    preset: PresetName = "best",
    backbone: str | None = None,
    size: int | None = None,
    detector: str = "mahalanobis",
    reject_rate: float = DEFAULT_REJECT_RATE,
    confidence: float | None = None,
    device: Device = "auto",
    half: bool = False,
    serving_only: bool = False,
    overwrite: bool = False,
    seed: int = 0,
) -> FitSummary:
    """Fit a classifier and an OOD score on a frozen backbone. The options are the command's."""
    data, output = Path(data), Path(output)
    check_destination(output, overwrite=overwrite)
    if detector != "mahalanobis":
        raise UsageError(f"The detector must be mahalanobis, not {detector!r}.")
    processor = torch_device(device)
    if backbone is None:
        backbone, size = PRESETS[preset].backbone, size or PRESETS[preset].size
    extractor = Backbone(backbone, size)
    spec = InputSpec(height=extractor.size, width=extractor.size)

    dataset = read_dataset(data, spec, reject_rate=reject_rate, confidence=confidence, seed=seed)
    say(f"Fitting {backbone} at {extractor.size} px on {processor}")
    features = extract_features(extractor, [p.path for p in dataset.train], spec, processor)
    labels = torch.tensor([photo.label for photo in dataset.train], device=processor)

    guard = FeatureGuard(extractor, len(dataset.classes)).to(processor)
    say("Fitting the classifier and the score")
    guard.head.fit(features, labels)
    guard.detector.fit(features, labels)

    published = publish(
        guard,
        output,
        classes=dataset.classes,
        spec=spec,
        method=detector,
        calibration=pixel_batches([p.path for p in dataset.calibration], spec, "Calibrating"),
        fitted=dataset.fitted,
        architecture=guard.architecture,
        provenance={
            "command": "fit",
            "backbone": backbone,
            "training_photos": len(dataset.train),
            "half_precision_weights": half,
            "seed": seed,
        },
        reject_rate=reject_rate,
        confidence=confidence,
        device=device,
        half=half,
        serving_only=serving_only,
        overwrite=overwrite,
    )
    summary = summarise(dataset, published)
    write_fit_report(summary, data)
    return summary
