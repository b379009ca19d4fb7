"""Running a feature extractor over photos in ONNX Runtime: faster than torch, and as served."""

from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from oodguard.bundle.files import checksum
from oodguard.calibration.neighbours import Points, unit
from oodguard.images import Pixels
from oodguard.options import Device
from oodguard.runtime.engine import Floats, open_engine
from oodguard_training.data.feature_cache import FeatureCache
from oodguard_training.data.loading import run_graph
from oodguard_training.data.photos import Photo
from oodguard_training.models.extractor import FEATURES, FeatureExtractor


class FeatureRunner:
    def __init__(
        self, extractor: FeatureExtractor, device: Device, cache: Path | None = None
    ) -> None:
        self.extractor, self._folder = extractor, cache
        graphs = {"the float graph": extractor.float_graph, "the graph": extractor.graph}
        readers = {name: graph.SerializeToString for name, graph in graphs.items() if graph}
        self.engine, name = open_engine(readers, extractor.spec, device)
        key = f"{checksum(readers[name]())[:24]}-{self.engine.device}-{version('oodguard')}"
        self._cache = FeatureCache(cache, key)

    def __call__(self, batches: Iterable[Pixels]) -> Tensor:
        return torch.from_numpy(run_graph(self.engine, batches)[FEATURES])

    def as_shipped(self) -> FeatureRunner:
        """A runner of the very numbers that ship, which a lossy graph gives on a CPU."""
        if self.extractor.shortcuts and self.engine.device == "cuda":
            return FeatureRunner(self.extractor, "cpu", self._folder)
        return self

    def photos(self, photos: Sequence[Photo], description: str) -> Tensor:
        """One row for each photo, from the cache where it has one."""

        def run(batch: Sequence[Photo]) -> Floats:
            pixels = np.stack([photo.read(self.extractor.spec) for photo in batch])
            return self.engine.outputs(pixels)[FEATURES]

        return torch.from_numpy(
            self._cache.rows_of(photos, run, self.engine.max_batch, description)
        )

    def embeddings(self, photos: Sequence[Photo]) -> Points:
        """The directions of the final features."""
        *earlier, width = self.extractor.widths
        rows = self.photos(photos, "Extracting features").numpy()
        return unit(rows[:, sum(earlier) : sum(earlier) + width])
