"""The network that `fit` guards, with how its input is to be prepared."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from oodguard.images import InputSpec, Pixels
from oodguard_training.fitting.config import FitConfig
from oodguard_training.models.extractor import FeatureExtractor, export_extractor
from oodguard_training.models.hooks import tap
from oodguard_training.models.loader import (
    Preprocessing,
    create_model,
    logits_of,
)
from oodguard_training.models.normalisation import Normalisation
from oodguard_training.models.stages import Taps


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
