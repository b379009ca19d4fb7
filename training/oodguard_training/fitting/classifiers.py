"""A user's own classifier as the network that `fit` guards."""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from oodguard.errors import UsageError
from oodguard.images import Pixels
from oodguard_training.fitting.config import FitConfig
from oodguard_training.fitting.source import Source, TorchSource, as_grey
from oodguard_training.models import hugging_face
from oodguard_training.models.activation import remove_activation
from oodguard_training.models.class_names import names_in
from oodguard_training.models.extractor import FeatureExtractor
from oodguard_training.models.loader import (
    create_model,
    give_two_logits,
    published_preprocessing,
    timm_preprocessing,
    trial_run,
)
from oodguard_training.models.normalisation import IMAGENET, Normalisation
from oodguard_training.models.onnx_file import metadata
from oodguard_training.models.onnx_file.classifier import OnnxClassifier
from oodguard_training.models.onnx_file.feed import Feed
from oodguard_training.models.onnx_file.graph import Graph
from oodguard_training.models.preprocessing import UNPUBLISHED, Preprocessing, sides, size_of
from oodguard_training.models.stages import Taps
from oodguard_training.models.weights import SavedWeights
from oodguard_training.progress import say

WEIGHTS_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".safetensors", ".tar")
TENSORFLOW_SUFFIXES = (".h5", ".keras", ".pb", ".tflite")


class NamedClassifier(TorchSource):
    def __init__(self, name: str, config: FitConfig) -> None:
        library, _, architecture = name.rpartition(":")
        library = library or "timm"
        if library not in ("timm", "torchvision"):
            raise UsageError(
                f"There is no file {name}; a named model is timm:X, torchvision:X or hf:X."
            )
        published = published_preprocessing(library, architecture)
        if config.weights is None:
            raise UsageError(f"--classifier {name} needs your trained weights, as --weights FILE.")
        template = create_model(library, architecture, config.size or published.size, 2)
        weights = SavedWeights(Path(config.weights), template, config.weights_key)
        super().__init__(name, config, as_grey(published) if weights.is_grey else published)
        count = weights.output_count
        self._create(library, architecture, count, binary=count == 1, grey=weights.is_grey)
        weights.load_into(self.model)

    def prepare(self, class_count: int) -> int:
        channels = 1 if self.rule.grey else 3
        return trial_run(self.model.eval(), self.spec.height, self.spec.width, 1, channels).shape[1]


class ModuleClassifier(TorchSource):
    """It changes `model`, which must therefore be its own."""

    def __init__(
        self, name: str, model: nn.Module, config: FitConfig, published: Preprocessing
    ) -> None:
        stems = (each for each in model.modules() if isinstance(each, nn.Conv2d))
        size = sides(config.size or published.size)
        self.model = model.cpu().float().eval()
        try:
            trial_run(model, *size)
        except UsageError:
            if getattr(next(stems, None), "in_channels", 3) != 1:
                raise
            published = as_grey(published)
        super().__init__(name, config, published)
        self.own_classes = names_in(getattr(getattr(model, "config", None), "id2label", None))

    def prepare(self, class_count: int) -> int:
        shape = (2, 1 if self.rule.grey else 3, self.spec.height, self.spec.width)
        count = trial_run(self.model, *shape[2:], channels=shape[1]).shape[1]
        images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        if activation := remove_activation(self.model, images):
            say(f"It ends in a {activation}, so its logits are read from before that")
        if count == 1:
            give_two_logits(self.model)
        return max(count, 2)


class OnnxSource(Source):
    has_gradients = False

    def __init__(self, path: Path, config: FitConfig) -> None:
        self._graph = graph = Graph(path)
        feed = Feed(graph, path)
        rule = IMAGENET if feed.dtype.is_floating_point else Normalisation(pixel_max=255)
        unstated = replace(UNPUBLISHED, rule=rule, size=metadata.ANY_SIZE)
        stated = _unless_told(lambda: metadata.stated_preprocessing(graph.model, path), config)
        published = stated if stated and feed.dtype.is_floating_point else unstated
        told_height, told_width = sides(config.size or (stated or unstated).size)
        height, width = feed.height or told_height, feed.width or told_width
        if not (height and width):
            raise UsageError(f"{path} takes any size; give the one it was trained at, as --size.")
        if config.size not in (None, height, (height, width)):
            raise UsageError(
                f"{path} takes {height} x {width} pixels, not {told_height} x {told_width}."
            )
        self._arrange = feed.arrange(height, width)
        if self._arrange.layout.channels == 1:
            published = as_grey(published)
        super().__init__(path.name, replace(config, size=size_of(height, width)), published)
        self.own_classes = metadata.class_names(graph.model, path)

    def prepare(self, class_count: int) -> int:
        self._classifier = OnnxClassifier(self._graph, self._arrange, self.spec, class_count)
        return self._classifier.output_count

    def classify(self, normalised: Tensor) -> Tensor:
        return self._classifier(normalised)

    def extractor(self, taps: Taps, samples: Pixels) -> FeatureExtractor:
        return self._classifier.extractor(self.rule, taps, self.config.layers, samples)


def _unless_told(
    read: Callable[[], Preprocessing | None], config: FitConfig
) -> Preprocessing | None:
    """A model's own account of its preprocessing may be unusable if the options give one."""
    try:
        return read()
    except UsageError as error:
        if config.mean is None and config.pixel_max is None:
            raise UsageError(
                f"{error} Or give its preprocessing yourself: --size, --crop, --mean and --std."
            ) from error
        say(f"{error} Going by the options alone.")
        return None


def _module(model: nn.Module, config: FitConfig) -> Source:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    own = getattr(model, "pretrained_cfg", None)  # timm's models carry their own
    published = timm_preprocessing(own) if own else UNPUBLISHED
    return ModuleClassifier(type(model).__name__, copy.deepcopy(model), config, published)


def _hugging_face(name: str, config: FitConfig) -> Source:
    location = str(Path(name).expanduser()) if name.startswith("~") else name
    model = hugging_face.load_classifier(location)
    published = _unless_told(lambda: hugging_face.processor_preprocessing(location), config)
    shown = Path(location).resolve().name if Path(location).is_dir() else name
    return ModuleClassifier(f"hf:{shown}", model, config, published or UNPUBLISHED)


def _refuse_weights(config: FitConfig, kind: str) -> None:
    if config.weights is not None or config.weights_key is not None:
        raise UsageError(
            f"--weights goes with an architecture's name, as timm:resnet18; {kind} has its own."
        )


def open_classifier(model: nn.Module | str | Path, config: FitConfig) -> Source:
    if config.backbone is not None:
        raise UsageError("Give --classifier or --backbone, not both.")
    if isinstance(model, nn.Module):
        _refuse_weights(config, "a module")
        return _module(model, config)
    if str(model).startswith("hf:"):
        _refuse_weights(config, "a Hugging Face model")
        return _hugging_face(str(model).removeprefix("hf:"), config)
    path = Path(model)
    if path.suffix.lower() in TENSORFLOW_SUFFIXES or (path / "saved_model.pb").is_file():
        raise UsageError(f"{path.name} is a TensorFlow model: convert it to ONNX, with tf2onnx.")
    if (path / "config.json").is_file():
        raise UsageError(f"{path} is a folder: give its ONNX file, or --classifier hf:{path}.")
    if path.suffix.lower() in WEIGHTS_SUFFIXES:
        raise UsageError(
            f"{path.name} may hold weights, but code is never unpickled: name the architecture, "
            f"as in --classifier torchvision:resnet18 --weights {path.name}, or export it to ONNX."
        )
    if path.is_file() or path.suffix.lower() == ".onnx":
        _refuse_weights(config, "an ONNX file")
        return OnnxSource(path, config)
    return NamedClassifier(str(model), config)
