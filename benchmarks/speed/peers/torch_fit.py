"""Fit a linear head, a pytorch-ood detector and its threshold on a frozen timm backbone."""

import argparse
from pathlib import Path

import torch
from pytorch_ood.detector import Mahalanobis  # type: ignore[import-untyped,unused-ignore]
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.speed.peers.torch_model import Backbone, nearest_neighbour

BATCH = 16  # Larger ones fall out of a CPU's cache.
HELD_OUT_EVERY = 5
REJECT_RATE = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--backbone", required=True)
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--detector", choices=["knn", "mahalanobis"], required=True)
    parser.add_argument("--loader-workers", type=int, default=0)
    arguments = parser.parse_args()

    backbone = Backbone(arguments.backbone, arguments.size)
    photos = ImageFolder(arguments.photos, backbone.transform)
    loader = DataLoader(photos, BATCH, num_workers=arguments.loader_workers)
    features = torch.cat([backbone.features(images) for images, _ in loader])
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
        "backbone": arguments.backbone,
        "size": arguments.size,
        "classes": photos.classes,
        "weight": torch.tensor(head.coef_, dtype=torch.float32),
        "bias": torch.tensor(head.intercept_, dtype=torch.float32),
        "threshold": detector.predict_features(calibration).quantile(1 - REJECT_RATE).item(),
    }
    torch.save(state | learnt, arguments.output)


if __name__ == "__main__":
    main()
