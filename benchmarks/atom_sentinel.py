"""The sentinel and the certified detector of a hardened CIFAR-10 bundle, each alone."""

import torch

from benchmarks.atom_common import argument_parser, print_table
from benchmarks.atom_scoring import accepted_by, decoded, ood_samples
from oodguard import Guard
from oodguard.folders import find_images
from oodguard_training.evaluate.config import Family
from oodguard_training.guards.weights import restore_guard


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--bundle", default="cifar10-atom")
    arguments = parser.parse_args()
    bundle = Guard.load(arguments.bundle).bundle
    paths = {"test": find_images(arguments.data / "cifar10/test"), **ood_samples(arguments.data)}
    sets, hardened = decoded(paths, bundle.manifest.input), restore_guard(bundle)
    scores = {
        "Sentinel": lambda images: hardened.guard.sentinel(images)[1],
        "Certified": hardened.certified,
    }
    for name, score in scores.items():
        rows = accepted_by(score, torch.device("cpu"), sets, [Family.STRONG], radii=(2,))
        print_table([{name: key, **row} for key, row in rows.items()])


if __name__ == "__main__":
    main()
