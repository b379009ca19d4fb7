"""The network that `fit` guards, with how its input is to be prepared."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from oodguard.errors import UsageError
from oodguard.images import Pixels
from oodguard_training.fitting.config import FitConfig
from oodguard_training.models.extractor import FeatureExtractor, export_extractor
from oodguard_training.models.hooks import tap
from oodguard_training.models.loader import create_model, logits_of
from oodguard_training.models.normalisation import Normalisation
from oodguard_training.models.preprocessing import Preprocessing, size_of
from oodguard_training.models.stages import Taps


class Source(ABC):
    is_classifier = True
    has_gradients = True
    own_classes: list[str] | None = None
    """The names that a classifier's own files give its outputs."""

    def __init__(self, name: str, config: FitConfig, published: Preprocessing) -> None:
        self.name, self.config = name, config
        self.preprocessing = as_told(published, config)
        self.spec, self.rule = self.preprocessing.spec(), self.preprocessing.rule

    def prepare(self, class_count: int) -> int:
        """Finish loading, given the number of classes to expect, and count the logits."""
        return class_count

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

    def _create(self, library: str, name: str, class_count: int, **variant: bool) -> None:
        size = size_of(self.spec.height, self.spec.width)
        self.recipe = {"library": library, "name": name, "size": size, "class_count": class_count}
        self.recipe |= {key: True for key, applies in variant.items() if applies}
        self.model = create_model(**self.recipe, pretrained=not self.is_classifier)


def as_told(published: Preprocessing, config: FitConfig) -> Preprocessing:
    """The published preprocessing, with whatever the options say in its place."""
    rule = published.rule
    # A published mean and std are for their own range of pixels, and for their own colours.
    if config.pixel_max not in (None, rule.pixel_max):
        rule = Normalisation(bgr=rule.bgr, grey=rule.grey)
    if config.bgr not in (None, rule.bgr) and not rule.grey:
        rule = rule.swapped()
    told = {"mean": config.mean, "std": config.std, "pixel_max": config.pixel_max}
    given: dict[str, Any] = {name: value for name, value in told.items() if value is not None}
    rule = replace(rule, **given)
    if rule.grey and len(rule.mean + rule.std) > 2:
        raise UsageError("The classifier takes one channel, so --mean and --std take one number.")
    crop = published.crop if config.crop is None else config.crop
    if config.crop_mode and config.crop is None:
        crop = crop or 1
    return Preprocessing(
        rule,
        config.size or published.size,
        crop,
        config.interpolation or published.interpolation,
        config.crop_mode or (published.crop_mode if config.crop is None else "center"),
    )


def as_grey(published: Preprocessing) -> Preprocessing:
    """For one channel. A mean or std for each colour says nothing of it."""
    rule = published.rule
    is_uniform = len(set(rule.mean)) == len(set(rule.std)) == 1
    mean, std = (rule.mean[:1], rule.std[:1]) if is_uniform else ((0.0,), (1.0,))
    return replace(published, rule=Normalisation(mean, std, rule.pixel_max, grey=True))
