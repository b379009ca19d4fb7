"""`oodguard fit`: from photos, and perhaps a classifier, to a calibrated bundle and its report."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from oodguard.bundle import files
from oodguard.bundle.writing import check_destination
from oodguard.calibration import Calibration
from oodguard.errors import UsageError
from oodguard.images import InputSpec, Pixels
from oodguard.runtime.engine import Engine, Floats
from oodguard_training.caching import default_cache
from oodguard_training.data import Dataset, Photo, digests_of, hold_out, read_dataset
from oodguard_training.detectors.auto import Auto
from oodguard_training.detectors.base import SteppingDetector, SummaryDetector
from oodguard_training.export import export_guard
from oodguard_training.fitting.guard import FeatureGuard, Judge, detector_class
from oodguard_training.fitting.joining import SAMPLES, Joined
from oodguard_training.fitting.learning import learn, wants_contrast
from oodguard_training.fitting.memory import Memory
from oodguard_training.fitting.options import FitOptions, Folder
from oodguard_training.fitting.photos import in_order, read_outliers, set_tuning_aside
from oodguard_training.fitting.report import FitSummary, write_fit_report
from oodguard_training.fitting.trial import choose, trial_photos
from oodguard_training.graphs.editing import store_in_half
from oodguard_training.graphs.precision import in_half
from oodguard_training.loading import pixel_batches, run_graph
from oodguard_training.networks.class_order import class_order
from oodguard_training.networks.extraction import Extractor
from oodguard_training.networks.sanity import CHECKED_PHOTOS, check_classifier
from oodguard_training.networks.shortcuts import faster_trunks
from oodguard_training.networks.sources import Source, open_source
from oodguard_training.networks.trunk import Trunk
from oodguard_training.progress import Stopwatch, say
from oodguard_training.publish import tensor_file, write_calibrated
from oodguard_training.tensors import to_images

Scorer = Callable[[Sequence[Photo], str], tuple[Floats, Floats]]


def fit(
    model: nn.Module | str | Path | None, data: Folder, output: Folder, **given: Any
) -> FitSummary:
    """Guard `model` on the photos in `data`, and write the bundle `output` and its report.

    `model` is a torch classifier, an ONNX file, an architecture's name (with `weights`), or None
    for a pretrained backbone. The options are those of `oodguard fit`, as in `FitOptions`.
    """
    options, data, output = FitOptions(**given), Path(data), Path(output)
    check_destination(output, overwrite=options.overwrite)
    source = open_source(model, options)
    _check_detector_suits(source, options)
    dataset, tuning, outliers = _read_photos(data, source, options)
    exporting = Stopwatch()
    extract = fastest_extractor(source, dataset.train, exporting)
    say(f"Running it on {extract.engine.device}. {extract.engine.device_note or ''}")
    judge, summary = learn(extract, dataset.train, tuning, outliers, options)

    say("Joining the score to the graph, and checking it against torch")
    extract, trunk = extract.as_shipped(), extract.trunk
    samples = _decoded(dataset.calibration[:SAMPLES], trunk.spec)
    with exporting:
        contents, score = _export(source, extract, judge, samples)
    logits, scores = score(dataset.calibration, "Calibrating")

    if not options.serving_only and trunk.network and trunk.recipe:
        state = FeatureGuard(trunk.network, judge).state_dict()
        contents[files.WEIGHTS] = tensor_file(state, half=options.half)
    if not options.serving_only and isinstance(judge.detector, SummaryDetector):
        held_out = dataset.calibration + (tuning if options.per_class else [])
        rows = extract.photos(held_out, "Keeping features for add-class")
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
        samples=samples,
        fitted=digests_of(dataset.train + tuning),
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
            "shortcuts": list(trunk.shortcuts),
            "training_photos": len(dataset.train),
            "tuning_photos": len(tuning),
            "outliers": len(outliers),
            "per_class": options.per_class,
            "half_precision_weights": options.half,
            "seed": options.seed,
        },
        overwrite=options.overwrite,
    )
    if dataset.test:
        tested = score(dataset.test, "Testing")
        logits, scores = np.concatenate([logits, tested[0]]), np.concatenate([scores, tested[1]])
    selection = judge.detector.selection if isinstance(judge.detector, Auto) else None
    result = FitSummary(bundle, dataset, logits.argmax(1), scores.astype(np.float64), selection)
    write_fit_report(result, data)
    say(f"Exporting took {exporting.seconds:.1f} s of the time")
    return result


def fastest_extractor(source: Source, train: list[Photo], exporting: Stopwatch) -> Extractor:
    """Export the network, with whichever lossy shortcuts cost nothing on the `train` photos."""
    options, kind = source.options, detector_class(source.options.detector)

    def extractor(trunk: Trunk) -> Extractor:
        if options.half and trunk.twin is None:
            trunk = replace(trunk, graph=copy.deepcopy(trunk.graph))
            store_in_half(trunk.graph)
        return Extractor(trunk, options.device, default_cache() if options.cache else None)

    say(f"Exporting {source.name} to ONNX")
    samples = _decoded(train[:SAMPLES], source.spec)
    with exporting:
        exact = source.trunk(kind.taps, samples)
    tried = trial_photos(train)
    # A user's classifier keeps its predictions, and the trial judges the final features alone.
    if options.exact or source.is_classifier or not tried or _needs_exact_graph(options):
        return extractor(exact)
    faster = exporting.each(faster_trunks(exact, samples))
    return choose(extractor(exact), map(extractor, faster), tried)


def _needs_exact_graph(options: FitOptions) -> bool:
    kind = detector_class(options.detector)
    return issubclass(kind, SteppingDetector) or kind.taps == "stages"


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
) -> tuple[Dataset, list[Photo], list[Photo]]:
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
    return np.stack([photo.read(spec) for photo in photos])


def _export(
    source: Source, extract: Extractor, judge: Judge, samples: Pixels
) -> tuple[dict[str, bytes], Scorer]:
    """Return the bundle's graphs, and a function that scores photos as the main one does."""
    trunk, options = extract.trunk, source.options
    if isinstance(judge.detector, SteppingDetector):
        assert trunk.network is not None
        guard = FeatureGuard(trunk.network, judge)
        model = export_guard(guard, trunk.spec, samples, half=options.half, gradients=True)
        engine = Engine(model, trunk.spec, options.device)
        return {files.MODEL: model}, lambda photos, description: run_graph(
            engine, pixel_batches([photo.path for photo in photos], trunk.spec, description)
        )
    joined = Joined(extract, _half_trunk(source, trunk), judge, samples, half=options.half)
    return joined.files, lambda *photos: joined.score(extract.photos(*photos))


def _half_trunk(source: Source, trunk: Trunk) -> onnx.ModelProto | None:
    """None for a user's classifier, and for a small bundle that CUDA can run as it is."""
    if source.is_classifier or (source.options.half and trunk.twin is None):
        return None
    return in_half(trunk.twin or trunk.graph)
