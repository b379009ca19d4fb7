"""From `fit`'s options to the network that it guards: a backbone, or the user's classifier."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from oodguard.errors import UsageError
from oodguard.images import InputSpec, Pixels
from oodguard_training.fitting.config import PRESETS, FitConfig
from oodguard_training.models.extractor import FeatureExtractor, export_extractor
from oodguard_training.models.hooks import tap
from oodguard_training.models.loader import (
    Preprocessing,
    create_model,
    logits_of,
    published_preprocessing,
)
from oodguard_training.models.normalisation import IMAGENET, Normalisation
from oodguard_training.models.onnx_classifier import OnnxClassifier
from oodguard_training.models.stages import Taps
from oodguard_training.models.weights import load_weights

UNPUBLISHED = Preprocessing(IMAGENET, 224, 0, "bilinear")


class Source(ABC):
    is_classifier = True
    has_gradients = True

    def __init__(self, name: str, config: FitConfig, published: Preprocessing) -> None:
        self.name, self.config = name, config
        crop = published.crop if config.crop is None else config.crop
        interpolation = config.interpolation or published.interpolation
        side = config.size or published.size
        self.spec = InputSpec.model_validate(
            {
                "height": side,
                "width": side,
                "decoding": f"{'crop' if crop else 'stretch'}-{interpolation}-1",
                "crop": crop or 1,
            }
        )
        told = {"mean": config.mean, "std": config.std, "pixel_max": config.pixel_max}
        given: dict[str, Any] = {name: value for name, value in told.items() if value is not None}
        # Preprocessing means are for pixels up to 1, so they do not carry over to another range.
        base = published.rule if config.pixel_max in (None, 1) else Normalisation()
        self.rule = replace(base, **given, bgr=config.bgr)

    def prepare(self, class_count: int) -> None:  # noqa: B027 (most sources are ready as made)
        """Finish loading, now that the number of classes is known."""

    @abstractmethod
    def classify(self, normalised: Tensor) -> Tensor: ...

    @abstractmethod
    def extractor(self, taps: Taps, samples: Pixels) -> FeatureExtractor: ...


class TorchSource(Source):
    model: nn.Module
    recipe: dict[str, Any] | None = None

    def classify(self, normalised: Tensor) -> Tensor:
        return logits_of(self.model.eval()(normalised))

    def extractor(self, taps: Taps, samples: Pixels) -> FeatureExtractor:
        kind = self.is_classifier
        network = tap(
            self.model, self.rule, self.spec, taps, is_classifier=kind, told=self.config.layers
        )
        return export_extractor(
            network, self.spec, samples, is_classifier=kind, model_recipe=self.recipe
        )

    def _create(self, library: str, name: str, class_count: int) -> None:
        size = self.spec.height
        self.recipe = {"library": library, "name": name, "size": size, "class_count": class_count}
        self.model = create_model(**self.recipe, pretrained=not self.is_classifier)


class Backbone(TorchSource):
    is_classifier = False

    def __init__(self, config: FitConfig) -> None:
        preset = PRESETS[config.preset]
        name = config.backbone or preset.backbone
        published = replace(published_preprocessing("timm", name), crop=0, interpolation="bicubic")
        sizes = [each.size for each in (preset, PRESETS["best"]) if each.backbone == name]
        super().__init__(name, config, replace(published, size=(*sizes, published.size)[0]))
        if config.interpolation is None and not config.crop:
            self.spec = self.spec.model_copy(update={"decoding": "stretch-mixed-2"})
        self._create("timm", name, 0)

    def extractor(self, taps: Taps, samples: Pixels) -> FeatureExtractor:
        # One extractor for most detectors, so that they share their cached features.
        return super().extractor("detail" if taps == "final" else taps, samples)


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


def open_source(model: nn.Module | str | Path | None, config: FitConfig) -> Source:
    if model is None:
        for name in ("weights", "classes", "expected_accuracy", "layers"):
            if getattr(config, name) is not None:
                raise UsageError(f"--{name.replace('_', '-')} goes with --classifier.")
        return Backbone(config)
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
