"""`oodguard fit`: from photos, and perhaps a classifier, to a calibrated bundle and its report."""

import copy
import inspect
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import nn

from oodguard.bundle import files
from oodguard.bundle.writing import check_destination
from oodguard.calibration.outliers import LEFT_OUT, OUTLIERS
from oodguard.errors import UsageError
from oodguard.images import Pixels
from oodguard.runtime.engine import Floats
from oodguard.sources import find_photos
from oodguard.teaching.offline import write_examples_table
from oodguard.teaching.teacher import MOST_EXAMPLES
from oodguard_training.bundling.draft import SAMPLES, Draft, Graphs, export_whole
from oodguard_training.bundling.run import finish, held_out
from oodguard_training.bundling.summary import Summary
from oodguard_training.data.audit import audit
from oodguard_training.data.audit.embedding import general_features
from oodguard_training.data.dataset import Dataset, read_dataset
from oodguard_training.data.feature_cache import default_cache
from oodguard_training.data.photos import Photo, digests_of, pixels_of
from oodguard_training.data.pools import Outliers, read_outliers
from oodguard_training.data.splits import set_tuning_aside, split
from oodguard_training.data.white_level import with_white_level
from oodguard_training.detectors.base import Needs, detector_class
from oodguard_training.export.editing import store_in_half
from oodguard_training.export.optimize.precision import in_half
from oodguard_training.fitting.backbones import Backbone
from oodguard_training.fitting.classifiers import open_classifier
from oodguard_training.fitting.config import FitConfig
from oodguard_training.fitting.extraction import FeatureRunner
from oodguard_training.fitting.incremental import IncrementalState
from oodguard_training.fitting.joining import join
from oodguard_training.fitting.learning import learn
from oodguard_training.fitting.lessons import OutlierLesson, examples_of
from oodguard_training.fitting.outputs import name_outputs, with_all_outputs
from oodguard_training.fitting.shortcuts import faster_extractors
from oodguard_training.fitting.source import Source
from oodguard_training.fitting.trial import choose, trial_photos
from oodguard_training.guards.features import FeatureGuard
from oodguard_training.guards.scoring_head import ScoringHead
from oodguard_training.guards.weights import weights_file
from oodguard_training.models.extractor import FeatureExtractor
from oodguard_training.options import Folder, keyword_parameters
from oodguard_training.progress import Stopwatch, say

FEWEST_OUTLIERS, MOST_OUTLIERS = 10, 20_000

Model = nn.Module | str | Path | None


class Fit[**Options](Protocol):
    def __call__(
        self,
        model: Model,
        data: Folder,
        output: Folder,
        *_: Options.args,
        **options: Options.kwargs,
    ) -> Summary: ...


def _taking[**Options](config: Callable[Options, FitConfig]) -> Fit[Options]:
    """`fit`, with the config's fields as its keywords, for type checkers and `help` alike."""

    def fit(
        model: Model, data: Folder, output: Folder, *args: Options.args, **options: Options.kwargs
    ) -> Summary:
        """Guard `model` on the photos in `data`, and write the bundle `output` and its report.

        `model` is a torch classifier, an ONNX file, an architecture's name (with `weights`),
        `hf:NAME`, or None for a pretrained backbone. The options are those of `oodguard fit`.
        """
        return _fit(model, Path(data), Path(output), config(*args, **options))

    signature = inspect.signature(fit)
    parameters = [*list(signature.parameters.values())[:3], *keyword_parameters(config)]
    fit.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return fit


fit = _taking(FitConfig)


def _fit(model: Model, data: Path, output: Path, config: FitConfig) -> Summary:
    check_destination(output, overwrite=config.overwrite)
    source = Backbone(config) if model is None else open_classifier(model, config)
    needs = detector_class(config.detector).needs
    dataset, classes = _read(data, source, needs)
    pool = [] if config.outliers is None else find_photos(config.outliers)
    pool = random.Random(0).sample(pool, min(len(pool), MOST_OUTLIERS))
    is_lesson = needs.outliers == "features" and 0 < len(pool) <= MOST_EXAMPLES
    outliers = read_outliers(pool, source.spec, dataset, 1 if is_lesson else FEWEST_OUTLIERS)
    examples: list[Photo] = []
    if is_lesson:  # So few do far more as a lesson than as a member of the detector.
        examples = sorted({*outliers.fitted, *outliers.reference}, key=lambda photo: photo.path)
        outliers = Outliers([], [])

    # The audit needs features, so the graph is chosen on a first split that knows of no groups.
    exporting, auditing = Stopwatch(), Stopwatch()
    runner = fastest_runner(source, split(dataset, config).train, exporting)
    say(f"Running it on {runner.engine.device}. {runner.engine.device_note or ''}")
    embed = auditing.excluding(runner.embeddings)
    if source.is_classifier:
        embed = partial(
            general_features, spec=source.spec, device=config.device, cache=_cache(config)
        )
    with auditing:
        dataset = audit(dataset, embed, config).apply(dataset, config)
    is_tuned = config.per_class or needs.tuning or (bool(pool) and needs.outliers == "tuning")
    dataset = split(dataset, config, may_cross_validate=not (is_tuned or needs.gradients))
    tuning: list[Photo] = []
    if is_tuned:
        dataset, tuning = set_tuning_aside(dataset, config, train_is_seen=source.is_classifier)
    head, cross_validated = learn(runner, dataset, tuning, outliers.fitted, config)
    selection = head.detector.selection
    if head.head is None:
        dataset, selection = with_all_outputs(dataset, selection, classes)

    say("Joining the score to the graph, and checking it against torch")
    extractor, samples = runner.extractor, pixels_of(dataset.calibration[:SAMPLES], source.spec)
    with exporting:
        graphs = _export(source, runner.as_shipped(), head, samples)
    outputs = cross_validated or graphs.score(dataset.calibration, "Calibrating")
    held, contents = held_out(dataset.calibration, outputs), dict(graphs.files)
    foreign = graphs.score(outliers.reference, "Scoring outliers") if outliers.reference else {}
    if not config.serving_only and extractor.network and extractor.model_recipe:
        state = FeatureGuard(extractor.network, head).state_dict()
        contents[files.WEIGHTS] = weights_file(state, half=config.half)
    if "embedding" in outputs and (examples or not config.serving_only):
        bank = runner.embeddings(dataset.train)
        kept = IncrementalState.of_fit(
            dataset, bank, held, foreign.get("embedding", bank[:0]), config
        )
        contents[files.FEATURES] = kept.to_file()
    lesson = None
    if examples:
        scored = graphs.score(examples, "Scoring outliers")
        lesson = OutlierLesson(examples_of(examples, scored, dataset.classes), config.force)

    draft = Draft(
        contents,
        dataset.classes,
        extractor.spec,
        config.detector,
        architecture={
            "builder": "features",
            "arguments": {
                "network": extractor.recipe(),
                "judge": head.record(),
                "logit_count": extractor.logit_count,
            },
        },
        provenance={
            "command": "fit",
            "network": source.name,
            "preprocessing": source.preprocessing.as_options() if source.is_classifier else None,
            "shortcuts": list(extractor.shortcuts),
            "training_photos": len(dataset.train),
            "tuning_photos": len(tuning),
            "outliers": len(pool),
            "per_class": config.per_class,
            "half_precision_weights": config.half,
        },
        fitted=dataset.fitted | digests_of(tuning),
        samples=samples,
        outlier_scores={
            # A user's classifier has seen every class, so none was truly left out.
            LEFT_OUT: np.zeros(0, "f4") if source.is_classifier else _left_out_scores(head),
            OUTLIERS: foreign.get("score", np.zeros(0, "f4")),
        },
        rejects_far_outliers=head.detector.rejects_far_outliers,
        teach=lesson,
        left_out=[files.FEATURES] if config.serving_only else [],
    )
    summary = finish(draft, dataset, held, graphs.score, output, config, selection)
    if lesson:
        write_examples_table(summary.bundle, lesson.taught)
    say(f"Exporting took {exporting.seconds:.1f} s, and the audit {auditing.seconds:.1f} s")
    return summary


def fastest_runner(source: Source, train: list[Photo], exporting: Stopwatch) -> FeatureRunner:
    """Export the network, with whichever lossy shortcuts cost nothing on the `train` photos."""
    config, needs = source.config, detector_class(source.config.detector).needs

    def runner(extractor: FeatureExtractor) -> FeatureRunner:
        if config.half and extractor.float_graph is None:
            extractor = replace(extractor, graph=copy.deepcopy(extractor.graph))
            store_in_half(extractor.graph)
        return FeatureRunner(extractor, config.device, _cache(config))

    say(f"Exporting {source.name} to ONNX")
    samples = pixels_of(train[:SAMPLES], source.spec)
    with exporting:
        exact = source.extractor(needs.layers, samples)
    # A user's classifier keeps its predictions, and the trial tests the final features alone.
    stays_exact = (
        config.exact or source.is_classifier or needs.gradients or needs.layers == "stages"
    )
    if stays_exact or not (tried := trial_photos(train)):
        return runner(exact)
    faster = exporting.each(faster_extractors(exact, samples))
    return choose(runner(exact), map(runner, faster), tried)


def _cache(config: FitConfig) -> Path | None:
    return default_cache() if config.cache else None


def _read(data: Path, source: Source, needs: Needs) -> tuple[Dataset, list[str]]:
    """Read the photos, and check that the detector and any classifier suit them.

    Also return the class of each output, of which a classifier may have more than the data has.
    """
    config, name = source.config, source.config.detector
    if config.outliers is not None and needs.outliers == "unused":
        raise UsageError(f"The detector {name} has no use for --outliers.")
    if needs.gradients and not source.has_gradients:
        raise UsageError(
            f"{name} needs gradients, which an ONNX classifier does not give. Pass the "
            "architecture and --weights, or choose another detector."
        )
    if needs.tuning and config.outliers is None and not source.has_gradients:
        raise UsageError(f"On an ONNX classifier, {name} needs --outliers: FGSM takes gradients.")
    source.spec = with_white_level(source.spec, data, config.white_level)
    dataset = read_dataset(
        data,
        source.spec,
        calibration=config.calibration,
        train_is_seen=source.is_classifier,
        case_sensitive=config.case_sensitive,
    )
    if len(dataset.classes) < needs.classes:
        raise UsageError(f"{name} compares classes, and the data has only one.")
    if not source.is_classifier:
        return dataset, dataset.classes
    classes, photographed = name_outputs(source, dataset), set(dataset.classes)
    return dataset.in_order([name for name in classes if name in photographed]), classes


def _export(source: Source, runner: FeatureRunner, head: ScoringHead, samples: Pixels) -> Graphs:
    extractor, config = runner.extractor, source.config
    if head.detector.needs.gradients and extractor.network:
        guard = FeatureGuard(extractor.network, head)
        return export_whole(
            guard, extractor.spec, samples, config.device, half=config.half, gradients=True
        )
    # No fp16 graph for a user's classifier, or for a small bundle that CUDA can run as it is.
    if source.is_classifier or (config.half and extractor.float_graph is None):
        return join(runner, None, head, samples, half=config.half)
    return join(
        runner, in_half(extractor.float_graph or extractor.graph), head, samples, half=config.half
    )


def _left_out_scores(head: ScoringHead) -> Floats:
    selection, offsets = head.detector.selection, head.class_offsets
    scores = [
        each.scores - (offsets.offsets[each.taken_for] if offsets else 0)
        for each in (selection.left_out_classes if selection else ())
    ]
    return torch.cat([torch.zeros(0), *scores]).numpy()
