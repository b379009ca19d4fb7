"""Measure a CIFAR-10 bundle: on full-size photos, and under every family of attack."""

from pathlib import Path

import numpy as np

from benchmarks.atom_common import accepted, argument_parser, ood_folders, print_table
from oodguard import Guard
from oodguard.folders import find_images
from oodguard_training.evaluate import evaluate

# Garbage trucks are trucks to some and not to others, so they are counted on neither side.
IMAGENETTE = {
    "n02102040": "dog",
    "n03417042": "garbage truck",
    "n01440764": "tench",
    "n02979186": "cassette player",
    "n03000684": "chain saw",
    "n03028079": "church",
    "n03394916": "French horn",
    "n03425413": "gas pump",
    "n03445777": "golf ball",
    "n03888257": "parachute",
}


def full_size_photos(bundle: str, folder: Path) -> list[dict[str, object]]:
    """The share of each class that the bundle accepts at its own threshold."""
    guard = Guard.load(bundle)
    passed = {
        name: [not guard.predict(path).rejected for path in find_images(folder / synset)]
        for synset, name in IMAGENETTE.items()
    }
    passed["the last eight together"] = [f for flags in [*passed.values()][2:] for f in flags]
    return [
        {"Photos": name, "n": len(flags), "Accepted": 100 * float(np.mean(flags))}
        for name, flags in passed.items()
    ]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--bundle", default="cifar10-atom")
    parser.add_argument("--json", type=Path, help="for the whole evaluation, with intervals")
    arguments = parser.parse_args()
    data = arguments.data
    print_table(full_size_photos(arguments.bundle, data / "imagenette/val"))
    sets = ood_folders(data) | {"CIFAR-100": data / "cifar100/test"}
    # One of CIFAR-100's test images is also among CIFAR-10's training images, and is left out.
    inside = data / "cifar10/test"
    result = evaluate(
        arguments.bundle, inside, sets, ["all"], apart=["CIFAR-100"], skip_unusable=True
    )
    if arguments.json:
        arguments.json.write_text(result.to_json())
    print_table([{"Set": name or "Mean", **accepted(result, name)} for name in [None, *sets]])
    print(
        f"Accuracy: {result.id.accuracy}", f"ID rejected: {result.id.rejected_at_gamma}", sep="\n"
    )
    for forced in result.forced_rejections:
        print(f"ID rejected under {forced.condition}: {forced.rejected_at_5}")


if __name__ == "__main__":
    main()
