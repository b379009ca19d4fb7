"""A bundle's guard as a careful user would run it in PyTorch: timm's own network, in 16 bits."""

import argparse
from pathlib import Path

import numpy as np
import torch

from benchmarks.gpu.timing import BATCHES, describe_speed, some_photos
from benchmarks.speed.peers.setup import has_bf16
from oodguard.bundle import Bundle
from oodguard.images import Pixels, decode
from oodguard.runtime.engine import Floats
from oodguard_training.guards.features import FeatureGuard
from oodguard_training.guards.weights import restore_guard

# cuDNN searches for kernels at each new batch size, so batches are padded to one of these.
BUCKETS = (1, 8, 16, 32, 64, 128)


class TorchGuard:
    def __init__(self, folder: Path, device: str) -> None:
        torch.backends.cudnn.benchmark = True
        bundle = Bundle.open(folder)
        guard = restore_guard(bundle)
        if not isinstance(guard, FeatureGuard):
            raise SystemExit("The PyTorch peer needs a bundle that `fit` made.")
        for module in guard.modules():  # Merging tokens replaces each block's `forward`.
            vars(module).pop("forward", None)
        on_cpu = torch.bfloat16 if has_bf16() else torch.float32
        self.device, self.dtype = device, torch.float16 if device == "cuda" else on_cpu
        self.network = guard.network.to(device, self.dtype, memory_format=torch.channels_last)
        self.head = torch.nn.ModuleList([guard.scoring_head, *guard.additions]).to(device)
        shape = (BUCKETS[-1], bundle.manifest.input.height, bundle.manifest.input.width, 3)
        self._staged = torch.zeros(shape, dtype=torch.uint8, pin_memory=device == "cuda")
        self.staging = self._staged.numpy()
        for size in BUCKETS if device == "cuda" else BUCKETS[:1]:
            self.run_staged(size)

    def run(self, pixels: Pixels) -> tuple[Floats, Floats]:
        self.staging[: len(pixels)] = pixels
        return self.run_staged(len(pixels))

    @torch.inference_mode()
    def run_staged(self, count: int) -> tuple[Floats, Floats]:
        """The logits and scores of the first images in `staging`."""
        size = next(n for n in BUCKETS if n >= count) if self.device == "cuda" else count
        pixels = self._staged[:size].to(self.device, non_blocking=True)
        images = pixels.permute(0, 3, 1, 2).to(self.dtype) / 255
        outputs = self.head[0](self.network(images).float())
        for addition in self.head[1:]:
            outputs = addition(*outputs)
        return outputs[0][:count].cpu().numpy(), outputs[1][:count].cpu().numpy()


def time_alone(given: argparse.Namespace) -> None:
    guard, spec = TorchGuard(given.bundle, given.device), Bundle.open(given.bundle).manifest.input
    paths = some_photos(given.photos, min(given.limit, max(BATCHES)))
    pixels = np.stack([decode(path, spec) for path in paths])
    print(f"PyTorch {torch.__version__} in {guard.dtype}, {describe_speed(guard.run, pixels)}")
