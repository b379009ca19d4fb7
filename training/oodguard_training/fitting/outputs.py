"""A user's classifier beside the data: naming its outputs, and checking how it is fed."""

from dataclasses import replace
from pathlib import Path

import torch

from oodguard_training.data.dataset import Dataset
from oodguard_training.data.photos import labels_of, pixels_of
from oodguard_training.data.splits import hold_out
from oodguard_training.detectors.base import Selection
from oodguard_training.fitting.class_order import class_order, told_names
from oodguard_training.fitting.predictions import check_predictions, read_predictions
from oodguard_training.fitting.sanity import CHECKED_PHOTOS, check_classifier
from oodguard_training.fitting.source import Source
from oodguard_training.progress import say
from oodguard_training.tensors import to_images


def name_outputs(source: Source, dataset: Dataset) -> list[str]:
    """Return the class of each output, if the classifier works on the data with those."""
    config, told = source.config, told_names(source.config.classes)
    count = source.prepare(len(told or source.own_classes or dataset.classes))
    classes = class_order(told, source.own_classes, dataset.classes, count)
    say(f"Preprocessing: {source.preprocessing.as_options()}")
    if config.predictions is not None:
        theirs = read_predictions(Path(config.predictions), dataset.root, classes)
        check_predictions(source, theirs)
        if config.expected_accuracy is None:
            return classes
    train = dataset.in_order(classes).train
    checked = hold_out(train, CHECKED_PHOTOS, config.seed, keep_classes=False)[1]
    images = to_images(torch.from_numpy(pixels_of(checked, source.spec)))
    labels = torch.from_numpy(labels_of(checked))
    check_classifier(
        source.classify, source.rule, images, labels, classes, config.expected_accuracy
    )
    return classes


def with_all_outputs(
    dataset: Dataset, selection: Selection | None, classes: list[str]
) -> tuple[Dataset, Selection | None]:
    """Number the classes as the outputs are. The audit and detectors saw only those with photos."""
    index = {name: label for label, name in enumerate(classes)}
    output_of = [index[name] for name in dataset.classes]
    disagreements = [
        replace(
            each,
            photo=replace(each.photo, label=output_of[each.photo.label]),
            predicted=output_of[each.predicted],
        )
        for each in dataset.disagreements
    ]
    if selection is not None:
        left_out = [
            replace(each, label=output_of[each.label], taken_for=output_of[each.taken_for])
            for each in selection.left_out_classes
        ]
        selection = replace(selection, left_out_classes=left_out)
    return replace(dataset.in_order(classes), disagreements=disagreements), selection
