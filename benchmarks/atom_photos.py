"""What a CIFAR-10 bundle accepts, at its own γ, of full-size photos."""

from pathlib import Path
from statistics import fmean

from timm.data import ImageNetInfo

from benchmarks.atom_common import argument_parser, print_table
from oodguard import Guard
from oodguard.folders import find_images

IMAGENETTE_DOG, IMAGENETTE_TRUCK = "n02102040", "n03417042"
IMAGENETTE_OTHERS = {
    "n01440764": "tench",
    "n02979186": "cassette player",
    "n03000684": "chain saw",
    "n03028079": "church",
    "n03394916": "French horn",
    "n03425413": "gas pump",
    "n03445777": "golf ball",
    "n03888257": "parachute",
}
# ImageNet's class numbers, by what they are to CIFAR-10 (model-labelled).
IMAGENET_OURS = {
    "dogs": [*range(151, 269)],
    "birds": [*range(7, 25), *range(80, 101), *range(127, 147)],
    "cars and trucks": [436, 468, 511, 555, 569, 609, 627, 656, 675, 717, 751, 817, 864, 867],
    "cats and frogs": [*range(281, 286), 30, 31, 32],
    "ships": [403, 510, 554, 625, 628, 724, 814, 833],
    "airplanes and horses": [404, 895, 908, 339, 603],
}
IMAGENET_DOUBTFUL = {
    "wild dogs and cats": [*range(269, 281), *range(286, 294)],
    "hoofed": [340, 351, 352, 353],
    "on the road": [407, 654, 661, 734, 757, 779, 803, 874],
    "off it": [408, 561, 573, 586, 705, 730, 829, 847, 866],
    "afloat or aloft": [405, 472, 484, 576, 693, 780, 871, 914],
    "parts, or often beside one of ours": [475, 479, 537, 581, 726],
}


def imagenette(folder: Path) -> dict[str, list[Path]]:
    """Garbage trucks are trucks to some and not to others, so they count on neither side."""
    others = {name: find_images(folder / synset) for synset, name in IMAGENETTE_OTHERS.items()}
    return {
        "dog": find_images(folder / IMAGENETTE_DOG),
        "garbage truck": find_images(folder / IMAGENETTE_TRUCK),
        **others,
        "the last eight together": [path for paths in others.values() for path in paths],
    }


def imagenet_sample(folder: Path) -> dict[str, list[Path]]:
    """One photo of each of ImageNet's classes, named after its synset."""
    synsets = ImageNetInfo().label_names()
    photo = {synsets.index(path.name.partition("_")[0]): path for path in find_images(folder)}
    ours = [number for numbers in IMAGENET_OURS.values() for number in numbers]
    doubtful = [number for numbers in IMAGENET_DOUBTFUL.values() for number in numbers]
    others = sorted(set(photo) - {*ours, *doubtful})
    groups = {**IMAGENET_OURS, "all those together": ours, "other classes": others}
    return {name: [photo[number] for number in numbers] for name, numbers in groups.items()}


def print_accepted(guard: Guard, groups: dict[str, list[Path]]) -> None:
    distinct = {path for paths in groups.values() for path in paths}
    passed = {path: not guard.predict(path).rejected for path in distinct}
    print_table(
        [
            {"Photos": name, "n": len(paths), "Accepted": 100 * fmean(passed[p] for p in paths)}
            for name, paths in groups.items()
        ]
    )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--bundle", default="cifar10-atom")
    arguments = parser.parse_args()
    guard = Guard.load(arguments.bundle)
    print_accepted(guard, imagenette(arguments.data / "imagenette/val"))
    print_accepted(guard, imagenet_sample(arguments.data / "imagenet-sample"))


if __name__ == "__main__":
    main()
