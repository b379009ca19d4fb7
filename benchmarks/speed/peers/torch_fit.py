"""Fit a linear head, a pytorch-ood detector and its threshold on a frozen timm backbone."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch
from pytorch_ood.detector import Mahalanobis  # type: ignore[import-untyped,unused-ignore]
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.speed.peers.torch_model import Backbone, Reader, compiled_file, nearest_neighbour

BATCH = 16  # Larger ones fall out of a CPU's cache.
HELD_OUT_EVERY = 5
REJECT_RATE = 0.05
COMPILED_BATCH, TIMED_RUNS = 4, 5


def compile_if_faster(backbone: Backbone, pixels: Tensor, file: Path) -> dict[str, float]:
    """Return the processor's milliseconds an image, each way. The file stays only if it wins."""
    torch.set_num_threads(1)
    backbone.compile_into(file, pixels)
    runners = {"eager": backbone, "compiled": torch._inductor.aoti_load_package(str(file))}
    if torch.cosine_similarity(*(run(pixels) for run in runners.values())).min() < 0.99:
        raise SystemExit("The compiled backbone gives other features.")

    def milliseconds(run: Callable[[Tensor], Tensor]) -> float:
        started = time.process_time()
        run(pixels)
        return 1000 * (time.process_time() - started) / len(pixels)

    rounds = [[milliseconds(run) for run in runners.values()] for _ in range(TIMED_RUNS)]
    times = dict(zip(runners, map(min, zip(*rounds, strict=True)), strict=True))
    if times["eager"] < times["compiled"]:
        file.unlink()
    return times


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--networks", type=json.loads, required=True, help="[[name, size], ...]")
    parser.add_argument("--compile", action="store_true", help="for serving")
    parser.add_argument("--detector", choices=["knn", "mahalanobis"], required=True)
    parser.add_argument("--loader-workers", type=int, default=0)
    arguments = parser.parse_args()

    backbone = Backbone(arguments.networks)
    photos = ImageFolder(arguments.photos, loader=Reader(*arguments.networks[0][:2]))
    loader = DataLoader(photos, BATCH, num_workers=arguments.loader_workers)
    features = torch.cat([backbone(images) for images, _ in loader])
    labels = torch.tensor(photos.targets)
    held_out = torch.arange(len(labels)) % HELD_OUT_EVERY == HELD_OUT_EVERY - 1
    calibration, features, labels = features[held_out], features[~held_out], labels[~held_out]

    head = LogisticRegression(max_iter=200).fit(features.numpy(), labels.numpy())
    if arguments.detector == "knn":
        detector = nearest_neighbour(features, labels)
        learnt = {"features": features, "labels": labels}
    else:
        detector = Mahalanobis(None).fit_features(features, labels)
        learnt = {"means": detector.mu, "precision": detector.precision}
    state = {
        "networks": arguments.networks,
        "classes": photos.classes,
        "weight": torch.tensor(head.coef_, dtype=torch.float32),
        "bias": torch.tensor(head.intercept_, dtype=torch.float32),
        "threshold": detector.predict_features(calibration).quantile(1 - REJECT_RATE).item(),
    }
    if arguments.compile:
        pixels = torch.stack([photos[at][0] for at in range(COMPILED_BATCH)])
        print(compile_if_faster(backbone, pixels, compiled_file(arguments.output)))
    torch.save(state | learnt, arguments.output)


if __name__ == "__main__":
    main()
