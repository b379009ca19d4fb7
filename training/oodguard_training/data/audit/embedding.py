"""General-purpose features for the audit, where the job has no pretrained backbone of its own.

They come from the MobileNetV3 inside the shipped bundle, so that nothing is downloaded. A user's
classifier will not do: it has learnt the junk and the wrong labels by heart.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from oodguard.bundle import Bundle
from oodguard.bundle.reading import SHIPPED
from oodguard.calibration.neighbours import Points
from oodguard.images import InputSpec, decode
from oodguard.options import DEFAULT_BUNDLE, Device
from oodguard.runtime.engine import Floats
from oodguard.runtime.variants import start_engine
from oodguard_training.data.feature_cache import FeatureCache
from oodguard_training.data.photos import Photo


def general_features(
    photos: Sequence[Photo], *, spec: InputSpec, device: Device, cache: Path | None
) -> Points:
    bundle = Bundle.open(SHIPPED / DEFAULT_BUNDLE)
    engine = start_engine(bundle, "cpu" if device == "cpu" else "auto")[0]

    def run(batch: Sequence[Photo]) -> Floats:
        pixels = [decode(photo.read(spec), bundle.manifest.input) for photo in batch]
        return engine.outputs(np.stack(pixels))["embedding"]

    known = FeatureCache(cache, f"{bundle.digest[:24]}-{engine.device}")
    return known.rows_of(photos, run, engine.max_batch, "Auditing photos")
