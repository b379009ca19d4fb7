"""Processor time and memory of `fit` after the features, on synthetic ones of DINOv2-S's width.

python -m benchmarks.fit_scale --classes 1000 --images 100000
"""

import argparse
import resource
import time

import torch

from oodguard_training.detectors.sampling import balanced_sample
from oodguard_training.fitting.learning import fit_head
from oodguard_training.guards.scoring_head import ScoringHead

WIDTHS = [384, 384]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--images", type=int, required=True)
    given = parser.parse_args()
    torch.manual_seed(0)
    means, labels = (
        torch.randn(given.classes, sum(WIDTHS)),
        torch.arange(given.images) % given.classes,
    )
    rows = torch.randn(given.images, sum(WIDTHS)).mul_(2).add_(means[labels])

    started = time.process_time()
    head = fit_head(ScoringHead("auto", WIDTHS), rows, labels)
    seconds, peak = time.process_time() - started, resource.getrusage(0).ru_maxrss / 1000
    size = sum(tensor.nbytes for tensor in head.state_dict().values()) / 1e6
    print(
        f"{given.classes} classes, {given.images} images: {seconds:.0f} core-seconds, "
        f"{peak:.0f} MB at the peak, a bank of {len(balanced_sample(labels))}, {size:.1f} MB served"
    )


if __name__ == "__main__":
    main()
