"""Running a trunk over photos in ONNX Runtime: faster than torch, and what is served."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from oodguard.bundle.files import checksum
from oodguard.errors import UsageError, listing
from oodguard.images import Pixels
from oodguard.options import Device
from oodguard.runtime.engine import Engine, Floats, cuda_problem
from oodguard_training.caching import FeatureCache
from oodguard_training.data import Photo
from oodguard_training.loading import parallel_map, run_graph
from oodguard_training.networks.trunk import Trunk
from oodguard_training.progress import track


class Extractor:
    def __init__(self, trunk: Trunk, device: Device, cache: Path | None = None) -> None:
        self.trunk, self._folder = trunk, cache
        on_cuda = device != "cpu" and not cuda_problem(device)
        running = replace(trunk, graph=trunk.twin) if trunk.twin and on_cuda else trunk
        graph = running.runnable().SerializeToString()
        self.engine = Engine(graph, trunk.spec, device)
        key = f"{checksum(graph)[:24]}-{self.engine.device}-{version('oodguard')}"
        self.cache = FeatureCache(cache, key)

    def __call__(self, batches: Iterable[Pixels]) -> Tensor:
        return torch.from_numpy(run_graph(self.engine, batches)[0])

    def as_shipped(self) -> "Extractor":
        """An extractor of the very numbers that ship, which a lossy graph gives on a CPU."""
        if self.trunk.shortcuts and self.engine.device == "cuda":
            return Extractor(self.trunk, "cpu", self._folder)
        return self

    def photos(self, photos: Sequence[Photo], description: str) -> Tensor:
        """One row for each photo, from the cache where it has one."""

        def run(batch: Sequence[Photo]) -> Floats:
            return self.engine.run(np.stack([photo.read(self.trunk.spec) for photo in batch]))[0]

        known, size = self.cache.rows, self.engine.max_batch
        if missing := [photo for photo in photos if photo.digest not in known]:
            batches = [missing[at : at + size] for at in range(0, len(missing), size)]
            done = (row for part in parallel_map(run, batches) for row in torch.from_numpy(part))
            for photo, row in zip(missing, track(done, description, len(missing)), strict=True):
                known[photo.digest] = row
            self.cache.save()
        rows = torch.stack([known[photo.digest] for photo in photos])
        if broken := [str(photos[at].path) for at in (~rows.isfinite().all(1)).nonzero()[:, 0]]:
            raise UsageError(f"The network's output is not finite on: {listing(broken, 10)}.")
        return rows
