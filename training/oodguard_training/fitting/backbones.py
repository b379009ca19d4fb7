"""A preset, or any pretrained timm model, as the network that `fit` guards."""

from dataclasses import replace

from oodguard.errors import UsageError
from oodguard.images import Pixels
from oodguard_training.fitting.config import PRESETS, FitConfig
from oodguard_training.fitting.source import TorchSource
from oodguard_training.models.extractor import FeatureExtractor
from oodguard_training.models.loader import (
    published_preprocessing,
)
from oodguard_training.models.stages import Taps
from oodguard_training.options import flag_of


class Backbone(TorchSource):
    is_classifier = False

    def __init__(self, config: FitConfig) -> None:
        for option in ("weights", "classes", "expected_accuracy", "layers", "predictions"):
            if getattr(config, option) is not None:
                raise UsageError(f"{flag_of(option)} goes with --classifier.")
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
