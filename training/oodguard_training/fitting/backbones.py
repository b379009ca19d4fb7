"""A preset, or any pretrained timm model, as the network that `fit` guards."""

from dataclasses import asdict, replace

from oodguard.errors import UsageError
from oodguard.images import Pixels
from oodguard_training.fitting.config import PRESETS, FitConfig
from oodguard_training.fitting.source import TorchSource
from oodguard_training.models.ensemble import ENSEMBLES, create_ensemble
from oodguard_training.models.extractor import FeatureExtractor
from oodguard_training.models.loader import published_preprocessing
from oodguard_training.models.normalisation import Normalisation
from oodguard_training.models.preprocessing import Preprocessing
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
        if name in ENSEMBLES:
            published = Preprocessing(Normalisation(), PRESETS["max"].size, 0, "bicubic")
        else:
            published = published_preprocessing("timm", name)
        published = replace(published, crop=0, interpolation="bicubic")
        sizes = [each.size for each in (preset, PRESETS["best"]) if each.backbone == name]
        super().__init__(name, config, replace(published, size=(*sizes, published.size)[0]))
        if config.interpolation is None and not config.crop:
            self.spec = self.spec.model_copy(update={"decoding": "stretch-mixed-2"})
        if name in ENSEMBLES:
            self._create_ensemble(name)
        else:
            self._create("timm", name, 0)

    def _create_ensemble(self, name: str) -> None:
        if self.rule != Normalisation():
            raise UsageError(
                f"Each network of {name} normalises its own input, so it takes no --mean, --std, "
                "--pixel-max or --bgr."
            )
        members = [asdict(member) for member in ENSEMBLES[name]]
        self.recipe = {"members": members, "size": [self.spec.height, self.spec.width]}
        self.model = create_ensemble(**self.recipe, pretrained=True)

    def extractor(self, taps: Taps, samples: Pixels) -> FeatureExtractor:
        # One extractor for most detectors, so that they share their cached features.
        return super().extractor("detail" if taps == "final" else taps, samples)
