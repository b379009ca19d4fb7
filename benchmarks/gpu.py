"""CUDA against the CPU for parity, and against PyTorch for speed. It imports no other benchmark.

    pip install '.[train,cuda]'
    oodguard fit photos -o models/shop
    python benchmarks/gpu.py models/shop photos

It exits with 1 if more scores stray from the CPU's than the bundle's tolerance explains.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.stats import binom
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from oodguard import Guard
from oodguard.folders import find_images
from oodguard.images import InputSpec, Pixels, decode
from oodguard.runtime.machine import usable_cores
from oodguard_training.guards.weights import restore_guard
from oodguard_training.tensors import to_images

TARGET, BATCH, ROUNDS, PARITY_PHOTOS = 2, 32, 5, 256
MOST_BEYOND_TOLERANCE = 0.01  # The tolerance of a lossy graph is four deviations, not a bound.
FALSE_ALARMS = 0.001


class Photos(Dataset[Tensor]):
    """Ordinary Pillow decoding."""

    def __init__(self, paths: list[Path], spec: InputSpec) -> None:
        self.paths, self.size = paths, (spec.width, spec.height)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return torch.tensor(
            np.array(Image.open(self.paths[index]).convert("RGB").resize(self.size))
        )


def check_parity(guard: Guard, pixels: Pixels) -> bool:
    """Compare with the CPU in full batches, in padded ones, and one image at a time."""
    logits, scores = Guard(guard.bundle, "cpu").engine.run(pixels)
    tolerance, threshold = guard.manifest.score_tolerance, guard.calibration.threshold
    print(f"\nAgainst the CPU, on {len(pixels)} photos. The tolerance is {tolerance:.3g}.\n")
    print("| Batch | Largest gap | Beyond tolerance | Other verdict | Other label |")
    print("|---|---|---|---|---|")
    passed = True
    for size in (BATCH, 5, 1):
        parts = [guard.engine.run(pixels[at : at + size]) for at in range(0, len(pixels), size)]
        own_logits, own = map(np.concatenate, zip(*parts, strict=True))
        gaps = np.abs(own - scores)
        beyond = np.sum(~(gaps <= tolerance))
        verdicts = np.mean((own >= threshold) != (scores >= threshold))
        labels = np.mean(own_logits.argmax(1) != logits.argmax(1))
        print(f"| {size} | {gaps.max():.3g} | {beyond} | {verdicts:.1%} | {labels:.1%} |")
        passed &= bool(beyond <= binom.isf(FALSE_ALARMS, len(gaps), MOST_BEYOND_TOLERANCE))
    return passed


def plain_twin(guard: Guard) -> nn.Module:
    """The bundle's network as timm runs it: merging tokens replaces each block's `forward`."""
    network = restore_guard(guard.bundle)
    for module in network.modules():
        vars(module).pop("forward", None)
    return network.to(guard.engine.device)


@torch.inference_mode()
def in_torch(network: nn.Module, device: str, pixels: Tensor, *, half: bool) -> Tensor:
    with torch.autocast(device, torch.float16, enabled=half):
        scores: Tensor = network(to_images(pixels.to(device, non_blocking=True)))[1]
    return scores.cpu()


def rate(work: Callable[[], object], images: int, repeats: int) -> float:
    """Images a second: the median of some rounds, after one to warm up."""
    seconds = []
    for _ in range(ROUNDS + 1):
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        seconds.append(time.perf_counter() - started)
    return images * repeats / statistics.median(seconds[1:])


def compare_speed(guard: Guard, paths: list[Path], pixels: Pixels, repeats: int) -> None:
    device = guard.engine.device
    run = partial(in_torch, plain_twin(guard), device)
    loader = DataLoader(
        Photos(paths, guard.manifest.input),
        BATCH,
        num_workers=usable_cores(),
        persistent_workers=True,
        pin_memory=device == "cuda",
    )
    precisions = (False, True) if device == "cuda" else (False,)
    rows = {
        f"Graph, batch {len(batch)}": [
            rate(partial(guard.engine.run, batch), len(batch), repeats),
            *(
                rate(partial(run, torch.from_numpy(batch), half=half), len(batch), repeats)
                for half in precisions
            ),
        ]
        for batch in (pixels[:1], pixels[:BATCH])
    }

    def through_torch(*, half: bool) -> list[Tensor]:
        return [run(batch, half=half) for batch in loader]

    rows["Files to scores"] = [
        rate(lambda: list(guard.predict_many(paths)), len(paths), 1),
        *(rate(partial(through_torch, half=half), len(paths), 1) for half in precisions),
    ]
    print(f"\n| Images a second | oodguard | PyTorch, fp32 and fp16 | Ratio (target {TARGET}) |")
    print("|---|---|---|---|")
    for title, (ours, *theirs) in rows.items():
        peers = ", ".join(f"{each:.0f}" for each in theirs)
        print(f"| {title} | {ours:.0f} | {peers} | {ours / max(theirs):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", help="with its torch weights")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--limit", type=int, default=2000, help="the most photos to use")
    parser.add_argument("--repeats", type=int, default=50, help="runs of the graph in a round")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    given = parser.parse_args()

    torch.backends.cudnn.benchmark = True
    guard, paths = Guard.load(given.bundle, given.device), find_images(given.photos)[: given.limit]
    name = torch.cuda.get_device_name() if given.device == "cuda" else "the CPU"
    print(f"{guard.variant} on {name}, with {usable_cores()} cores")
    pixels = np.stack([decode(path, guard.manifest.input) for path in paths[:PARITY_PHOTOS]])
    agrees = check_parity(guard, pixels)
    compare_speed(guard, paths, pixels, given.repeats)
    raise SystemExit(0 if agrees else 1)


if __name__ == "__main__":
    main()
