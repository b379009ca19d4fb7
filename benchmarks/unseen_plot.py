"""Unseen classes accepted against requests a second, for each preset and its peers.

    taskset -c 0 python -m benchmarks.unseen_plot results.json BUNDLES PHOTOS docs/presets.png

BUNDLES holds one bundle for each preset, under its name. A rate is one over the processor time
that a photo takes from its file to its verdict, without HTTP. The peers' time is that of Pillow
and the same backbone in PyTorch, at the faster of fp32 and bf16; their detectors count as free.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.speed.plot import INK, OUR_COLOUR, PEER_COLOUR
from benchmarks.unseen import OURS, SERVED_PEER, Figures, best_peer, mean_of
from oodguard import Guard
from oodguard.folders import find_images
from oodguard_training.fitting.backbones import Backbone
from oodguard_training.fitting.config import FitConfig, PresetName
from oodguard_training.models.normalisation import Normalise
from oodguard_training.tensors import to_images

PHOTOS, BATCH, ROUNDS = 16, 8, 5


def rate(answer: Callable[[], object], count: int, rounds: int = ROUNDS) -> float:
    def seconds() -> float:
        started = time.process_time()
        answer()
        return time.process_time() - started

    answer()
    return count / median(seconds() for _ in range(rounds))


def our_rate(bundle: Path, photos: list[Path]) -> float:
    guard = Guard.load(bundle, "cpu")
    return rate(lambda: list(guard.predict_many(photos)), len(photos))


@torch.inference_mode()
def peer_rate(preset: PresetName, photos: list[Path]) -> float:
    source, batch = Backbone(FitConfig(preset=preset)), photos[:BATCH]
    network = torch.nn.Sequential(Normalise(source.rule), source.model).eval()
    size = (source.spec.width, source.spec.height)

    def answer(precision: torch.dtype) -> None:
        pixels = np.stack([Image.open(path).convert("RGB").resize(size) for path in batch])
        images = to_images(torch.from_numpy(pixels)).to(precision)
        network(images.contiguous(memory_format=torch.channels_last))

    rates = []
    for precision in (torch.float32, torch.bfloat16):
        network.to(precision, memory_format=torch.channels_last)
        rates.append(rate(partial(answer, precision), len(batch), rounds=3))
    return max(rates)


def draw(figures: dict[str, Figures], rates: dict[str, tuple[float, float]], file: Path) -> None:
    figure = Figure((6.5, 3.8), layout="constrained")
    panel = figure.add_subplot()
    lines = {
        "oodguard": (lambda _: OURS, 0, OUR_COLOUR),
        "PyTorch and pytorch-ood: its best detector": (best_peer, 1, INK),
        "PyTorch and pytorch-ood: KNN, k = 1": (lambda _: SERVED_PEER, 1, PEER_COLOUR),
    }
    for label, (detector, side, colour) in lines.items():
        points = [(rates[name][side], means[detector(means)][0]) for name, means in figures.items()]
        panel.plot(*zip(*points, strict=True), "o-", color=colour, label=label, linewidth=1)
    for name, means in figures.items():
        point = (rates[name][0], means[OURS][0])
        panel.annotate(name, point, (5, -12), textcoords="offset points", color=OUR_COLOUR)
    panel.set(
        xscale="log",
        ylim=(0, 100),
        xlabel="Requests a second on one core, from processor time",
        ylabel="Unseen classes accepted, % (lower is better)",
    )
    ticks = [5, 10, 20, 50, 100, 200]
    panel.set_xticks(ticks, map(str, ticks))
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, loc="upper left")
    figure.savefig(file, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("results", "bundles", "photos", "plot"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    torch.set_num_threads(1)
    figures = {name: mean_of(runs) for name, runs in json.loads(given.results.read_text()).items()}
    photos, rates = find_images(given.photos)[:PHOTOS], {}
    print("| Preset | Requests a second | In PyTorch |")
    for preset in figures:
        ours, theirs = our_rate(given.bundles / preset, photos), peer_rate(preset, photos)
        print(f"| {preset} | {ours:.1f} | {theirs:.1f} |", flush=True)
        rates[preset] = ours, theirs
    draw(figures, rates, given.plot)


if __name__ == "__main__":
    main()
