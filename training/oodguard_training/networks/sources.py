"""From `fit`'s options to the network that it guards: a backbone, or the user's classifier."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from oodguard.errors import UsageError
from oodguard.images import InputSpec, Pixels
from oodguard_training.fitting.options import PRESETS, FitOptions
from oodguard_training.networks.backbone import Published, create_model, published_with
from oodguard_training.networks.onnx_classifier import OnnxClassifier
from oodguard_training.networks.preprocessing import IMAGENET, Normalisation
from oodguard_training.networks.tapped import logits_of, tap, torch_trunk
from oodguard_training.networks.trunk import Taps, Trunk
from oodguard_training.networks.weights import load_weights

UNPUBLISHED = Published(IMAGENET, 224, 0, "bilinear")


class Source(ABC):
    is_classifier = True
    has_gradients = True

    def __init__(self, name: str, options: FitOptions, published: Published) -> None:
        self.name, self.options = name, options
        crop = published.crop if options.crop is None else options.crop
        interpolation = options.interpolation or published.interpolation
        side = options.size or published.size
        self.spec = InputSpec.model_validate(
            {
                "height": side,
                "width": side,
                "decoding": f"{'crop' if crop else 'stretch'}-{interpolation}-1",
                "crop": crop or 1,
            }
        )
        told = {"mean": options.mean, "std": options.std, "pixel_max": options.pixel_max}
        given: dict[str, Any] = {name: value for name, value in told.items() if value is not None}
        # Published means are for pixels up to 1, so they do not carry over to another range.
        base = published.rule if options.pixel_max in (None, 1) else Normalisation()
        self.rule = replace(base, **given, bgr=options.bgr)

    def prepare(self, class_count: int) -> None:  # noqa: B027 (most sources are ready as made)
        """Finish loading, now that the number of classes is known."""

    @abstractmethod
    def classify(self, normalised: Tensor) -> Tensor: ...

    @abstractmethod
    def trunk(self, taps: Taps, samples: Pixels) -> Trunk: ...


class TorchSource(Source):
    model: nn.Module
    recipe: dict[str, Any] | None = None

    def classify(self, normalised: Tensor) -> Tensor:
        return logits_of(self.model.eval()(normalised))

    def trunk(self, taps: Taps, samples: Pixels) -> Trunk:
        kind = self.is_classifier
        network = tap(
            self.model, self.rule, self.spec, taps, is_classifier=kind, told=self.options.layers
        )
        return torch_trunk(
            network, self.spec, samples, is_classifier=kind, model_recipe=self.recipe
        )

    def _create(self, library: str, name: str, class_count: int) -> None:
        size = self.spec.height
        self.recipe = {"library": library, "name": name, "size": size, "class_count": class_count}
        self.model = create_model(**self.recipe, pretrained=not self.is_classifier)


class Backbone(TorchSource):
    is_classifier = False

    def __init__(self, options: FitOptions) -> None:
        preset = PRESETS[options.preset]
        name = options.backbone or preset.backbone
        published = replace(published_with("timm", name), crop=0, interpolation="bicubic")
        sizes = [each.size for each in (preset, PRESETS["best"]) if each.backbone == name]
        super().__init__(name, options, replace(published, size=(*sizes, published.size)[0]))
        if options.interpolation is None and not options.crop:
            self.spec = self.spec.model_copy(update={"decoding": "stretch-mixed-2"})
        self._create("timm", name, 0)

    def trunk(self, taps: Taps, samples: Pixels) -> Trunk:
        # One trunk for most detectors, so that they share their cached features.
        return super().trunk("detail" if taps == "final" else taps, samples)


class NamedClassifier(TorchSource):
    def __init__(self, name: str, options: FitOptions) -> None:
        library, _, self._architecture = name.rpartition(":")
        self._library = library or "timm"
        if self._library not in ("timm", "torchvision"):
            raise UsageError(
                f"There is no file {name}; an architecture is timm:X or torchvision:X."
            )
        super().__init__(name, options, published_with(self._library, self._architecture))
        if options.weights is None:
            raise UsageError(f"--classifier {name} needs your trained weights, as --weights FILE.")
        self._weights = Path(options.weights)

    def prepare(self, class_count: int) -> None:
        self._create(self._library, self._architecture, class_count)
        load_weights(self.model, self._weights)


class ModuleClassifier(TorchSource):
    def __init__(self, model: nn.Module, options: FitOptions) -> None:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        published = UNPUBLISHED
        if config := getattr(model, "pretrained_cfg", None):  # timm's models carry their own
            rule = Normalisation(tuple(config["mean"]), tuple(config["std"]))
            size = config["input_size"][-1]
            published = Published(rule, size, config["crop_pct"], config["interpolation"])
        super().__init__(type(model).__name__, options, published)
        self.model = copy.deepcopy(model).cpu().float()  # the caller's own is left as it was


class OnnxSource(Source):
    has_gradients = False

    def __init__(self, path: Path, options: FitOptions) -> None:
        self._classifier = OnnxClassifier(path)
        rule = Normalisation(pixel_max=255) if self._classifier.takes_bytes else IMAGENET
        super().__init__(path.name, options, replace(UNPUBLISHED, rule=rule))
        if self._classifier.size is not None:
            height, width = self._classifier.size
            if options.size not in (None, height):
                raise UsageError(f"{path} takes {height} x {width} pixels, not {options.size}.")
            self.spec = self.spec.model_copy(update={"height": height, "width": width})
        elif options.size is None:
            raise UsageError(f"{path} takes any size; give the one it was trained at, as --size.")

    def classify(self, normalised: Tensor) -> Tensor:
        return self._classifier(normalised)

    def trunk(self, taps: Taps, samples: Pixels) -> Trunk:
        return self._classifier.trunk(self.rule, self.spec, taps, self.options.layers, samples)


def open_source(model: nn.Module | str | Path | None, options: FitOptions) -> Source:
    if model is None:
        for name in ("weights", "classes", "expected_accuracy", "layers"):
            if getattr(options, name) is not None:
                raise UsageError(f"--{name.replace('_', '-')} goes with --classifier.")
        return Backbone(options)
    if options.backbone is not None:
        raise UsageError("Give --classifier or --backbone, not both.")
    if isinstance(model, nn.Module):
        return ModuleClassifier(model, options)
    path = Path(model)
    if path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".safetensors"):
        raise UsageError(
            f"{path.name} may hold weights, but code is never unpickled: name the architecture, "
            f"as in --classifier torchvision:resnet18 --weights {path.name}, or export it to ONNX."
        )
    if path.is_file() or path.suffix.lower() == ".onnx":
        return OnnxSource(path, options)
    return NamedClassifier(str(model), options)
