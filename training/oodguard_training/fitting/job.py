"""`oodguard fit`: from photos, and perhaps a classifier, to a calibrated bundle and its report."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from oodguard import bundle as files
from oodguard.calibration import Calibration
from oodguard.engine import Engine
from oodguard.errors import UsageError
from oodguard.images import InputSpec, Pixels, decode
from oodguard_training.data import Dataset, Photo, hold_out, read_dataset
from oodguard_training.detectors.auto import Auto
from oodguard_training.detectors.base import SteppingDetector, SummaryDetector
from oodguard_training.export import EXACT, HALVED, check_graph, checking_batch, export_guard
from oodguard_training.fitting.guard import FeatureGuard, Judge, detector_class
from oodguard_training.fitting.learning import learn, wants_contrast
from oodguard_training.fitting.memory import Memory
from oodguard_training.fitting.options import FitOptions, Folder
from oodguard_training.fitting.photos import in_order, read_outliers, set_tuning_aside
from oodguard_training.fitting.report import FitSummary, summarise, write_fit_report
from oodguard_training.graphs.editing import store_in_half
from oodguard_training.loading import parallel_map, pixel_batches
from oodguard_training.networks.class_order import class_order
from oodguard_training.networks.sanity import CHECKED_PHOTOS, check_classifier
from oodguard_training.networks.sources import Source, open_source
from oodguard_training.networks.trunk import Extractor, Trunk
from oodguard_training.progress import say
from oodguard_training.publish import Published, run_graph, tensor_file, write_calibrated
from oodguard_training.tensors import to_images


def fit(
    model: nn.Module | str | Path | None, data: Folder, output: Folder, **given: Any
) -> FitSummary:
    """Guard `model` on the photos in `data`, and write the bundle `output` and its report.

    `model` is a torch classifier, an ONNX file, an architecture's name (with `weights`), or None
    for a pretrained backbone. The options are those of `oodguard fit`, as in `FitOptions`.
    """
    options, data, output = FitOptions(**given), Path(data), Path(output)
    files.check_destination(output, overwrite=options.overwrite)
    source = open_source(model, options)
    _check_detector_suits(source, options)
    dataset, tuning, outliers = _read_photos(data, source, options)
    samples = _decoded(dataset.train[:7], source.spec)

    say(f"Exporting {source.name} to ONNX")
    trunk = source.trunk(detector_class(options.detector).taps, samples)
    if options.half:
        store_in_half(trunk.graph)
    extract = Extractor(trunk, options.device)
    say(f"Running it on {extract.engine.device}. {extract.engine.device_note or ''}")
    judge, summary = learn(trunk, extract, dataset.train, tuning, outliers, options)

    say("Joining the score to the graph, and checking it against torch")
    contents = {files.MODEL: _export(trunk, extract, judge, samples, half=options.half)}
    engine = Engine(contents[files.MODEL], trunk.spec, options.device)
    held_out = [photo.path for photo in dataset.calibration]
    logits, scores = run_graph(engine, pixel_batches(held_out, trunk.spec, "Calibrating"))

    if not options.serving_only and trunk.network and trunk.recipe:
        state = FeatureGuard(trunk.network, judge).state_dict()
        contents[files.WEIGHTS] = tensor_file(state, half=options.half)
    if not options.serving_only and isinstance(judge.detector, SummaryDetector):
        levelling = [photo.path for photo in tuning] if options.per_class else []
        rows = extract.photos(held_out + levelling, "Keeping features for add-class")
        labels = [photo.label for photo in dataset.calibration]
        contents[files.FEATURES] = Memory.of(judge, summary, rows, labels).to_file()
    bundle = write_calibrated(
        output,
        contents,
        Calibration.at_rate(scores, options.reject_rate, options.confidence),
        classes=dataset.classes,
        spec=trunk.spec,
        method=options.detector,
        logits=logits,
        fitted=dataset.fitted | {photo.digest for photo in tuning},
        architecture={
            "builder": "features",
            "arguments": {
                "network": trunk.recipe,
                "judge": judge.recipe(),
                "logit_count": trunk.logit_count,
            },
        },
        provenance={
            "command": "fit",
            "network": source.name,
            "training_photos": len(dataset.train),
            "tuning_photos": len(tuning),
            "outliers": len(outliers),
            "per_class": options.per_class,
            "half_precision_weights": options.half,
            "seed": options.seed,
        },
        overwrite=options.overwrite,
    )
    selection = judge.detector.selection if isinstance(judge.detector, Auto) else None
    result = summarise(dataset, Published(bundle, engine, logits, scores), selection)
    write_fit_report(result, data)
    return result


def _check_detector_suits(source: Source, options: FitOptions) -> None:
    kind, name = detector_class(options.detector), options.detector
    if options.outliers is not None and not kind.takes_outliers:
        raise UsageError(f"The detector {name} has no use for --outliers.")
    if source.has_gradients:
        return
    if issubclass(kind, SteppingDetector):
        raise UsageError(
            f"{name} needs gradients, which an ONNX classifier does not give. Pass the "
            "architecture and --weights, or choose another detector."
        )
    if kind.needs_contrast and options.outliers is None:
        raise UsageError(f"On an ONNX classifier, {name} needs --outliers: FGSM takes gradients.")


def _read_photos(
    data: Path, source: Source, options: FitOptions
) -> tuple[Dataset, list[Photo], list[Path]]:
    dataset = read_dataset(
        data,
        source.spec,
        reject_rate=options.reject_rate,
        confidence=options.confidence,
        seed=options.seed,
        calibration=None if options.calibration is None else Path(options.calibration),
        train_is_seen=source.is_classifier,
    )
    if len(dataset.classes) == 1 and options.detector in (
        "msp",
        "energy",
        "odin",
        "relative-mahalanobis",
    ):
        raise UsageError(f"{options.detector} compares classes, and the data has only one.")
    if source.is_classifier:
        dataset = in_order(dataset, class_order(options.classes, dataset.classes))
        source.prepare(len(dataset.classes))
        checked = hold_out(dataset.train, CHECKED_PHOTOS, options.seed, spare_last=False)[1]
        images = to_images(torch.from_numpy(_decoded(checked, source.spec)))
        labels = torch.tensor([photo.label for photo in checked])
        check_classifier(
            source.classify, source.rule, images, labels, dataset.classes, options.expected_accuracy
        )
    outliers = (
        read_outliers(Path(options.outliers), source.spec, dataset) if options.outliers else []
    )
    if not (options.per_class or wants_contrast(options)):
        return dataset, [], outliers
    return *set_tuning_aside(dataset, options, train_is_seen=source.is_classifier), outliers


def _decoded(photos: list[Photo], spec: InputSpec) -> Pixels:
    return np.stack(list(parallel_map(lambda photo: decode(photo.path, spec), photos)))


def _export(
    trunk: Trunk, extract: Extractor, judge: Judge, samples: Pixels, *, half: bool
) -> bytes:
    if isinstance(judge.detector, SteppingDetector):
        assert trunk.network is not None
        guard = FeatureGuard(trunk.network, judge)
        return export_guard(guard, trunk.spec, samples, half=half, gradients=True)
    # Mirrored, since a training photo itself lies at a distance of about zero from the bank.
    samples = checking_batch(samples[:, :, ::-1])
    rows = extract([samples])
    expected = [output.numpy() for output in judge(rows)]
    whole = judge.joined_to(trunk.graph, rows, half=half)
    return check_graph(whole, trunk.spec, samples, expected, HALVED if half else EXACT)
