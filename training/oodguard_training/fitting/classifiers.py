"""A user's own classifier as the network that `fit` guards."""

import copy
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from oodguard.errors import UsageError
from oodguard.images import Pixels
from oodguard_training.fitting.config import FitConfig
from oodguard_training.fitting.source import Source, TorchSource
from oodguard_training.models.extractor import FeatureExtractor
from oodguard_training.models.loader import (
    Preprocessing,
    published_preprocessing,
)
from oodguard_training.models.normalisation import IMAGENET, Normalisation
from oodguard_training.models.onnx_classifier import OnnxClassifier
from oodguard_training.models.stages import Taps
from oodguard_training.models.weights import load_weights

UNPUBLISHED = Preprocessing(IMAGENET, 224, 0, "bilinear")


class NamedClassifier(TorchSource):
    def __init__(self, name: str, config: FitConfig) -> None:
        library, _, self._architecture = name.rpartition(":")
        self._library = library or "timm"
        if self._library not in ("timm", "torchvision"):
            raise UsageError(
                f"There is no file {name}; an architecture is timm:X or torchvision:X."
            )
        super().__init__(name, config, published_preprocessing(self._library, self._architecture))
        if config.weights is None:
            raise UsageError(f"--classifier {name} needs your trained weights, as --weights FILE.")
        self._weights = Path(config.weights)

    def prepare(self, class_count: int) -> None:
        self._create(self._library, self._architecture, class_count)
        load_weights(self.model, self._weights)


class ModuleClassifier(TorchSource):
    def __init__(self, model: nn.Module, config: FitConfig) -> None:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        published = UNPUBLISHED
        if own := getattr(model, "pretrained_cfg", None):  # timm's models carry their own
            rule = Normalisation(tuple(own["mean"]), tuple(own["std"]))
            size = own["input_size"][-1]
            published = Preprocessing(rule, size, own["crop_pct"], own["interpolation"])
        super().__init__(type(model).__name__, config, published)
        self.model = copy.deepcopy(model).cpu().float()  # the caller's own is left as it was


class OnnxSource(Source):
    has_gradients = False

    def __init__(self, path: Path, config: FitConfig) -> None:
        self._classifier = OnnxClassifier(path)
        rule = Normalisation(pixel_max=255) if self._classifier.takes_bytes else IMAGENET
        super().__init__(path.name, config, replace(UNPUBLISHED, rule=rule))
        if self._classifier.size is not None:
            height, width = self._classifier.size
            if config.size not in (None, height):
                raise UsageError(f"{path} takes {height} x {width} pixels, not {config.size}.")
            self.spec = self.spec.model_copy(update={"height": height, "width": width})
        elif config.size is None:
            raise UsageError(f"{path} takes any size; give the one it was trained at, as --size.")

    def classify(self, normalised: Tensor) -> Tensor:
        return self._classifier(normalised)

    def extractor(self, taps: Taps, samples: Pixels) -> FeatureExtractor:
        return self._classifier.extractor(self.rule, self.spec, taps, self.config.layers, samples)


def _refuse_weights(config: FitConfig, kind: str) -> None:
    if config.weights is not None:
        raise UsageError(
            f"--weights goes with an architecture's name, as timm:resnet18; {kind} has its own."
        )


def open_classifier(model: nn.Module | str | Path, config: FitConfig) -> Source:
    if config.backbone is not None:
        raise UsageError("Give --classifier or --backbone, not both.")
    if isinstance(model, nn.Module):
        _refuse_weights(config, "a module")
        return ModuleClassifier(model, config)
    path = Path(model)
    if path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".safetensors"):
        raise UsageError(
            f"{path.name} may hold weights, but code is never unpickled: name the architecture, "
            f"as in --classifier torchvision:resnet18 --weights {path.name}, or export it to ONNX."
        )
    if path.is_file() or path.suffix.lower() == ".onnx":
        _refuse_weights(config, "an ONNX file")
        return OnnxSource(path, config)
    return NamedClassifier(str(model), config)
