"""What `harden` proves of the shipped clothing model, and what it costs.

`proof` and `speed` measure hardened copies of `clothing`. `lookalikes` fits and hardens bundles of
its own, each without three of the ten classes.
"""

import random
import time
from pathlib import Path

import numpy as np

from benchmarks.atom_common import TINY_IMAGENET, argument_parser, ood_folders, print_table
from oodguard import Guard
from oodguard.folders import find_images
from oodguard_training import fit
from oodguard_training.evaluate import EvalConfig, evaluate
from oodguard_training.harden.config import HardenConfig
from oodguard_training.harden.run import harden

PHOTOS, TIMED_ROUNDS, SPLITS, UNSEEN = 1000, 9, 3, 3
POOL_CLASSES, SHORT_STEPS = 10, 200


def proof(data: Path, bundles: list[Path]) -> None:
    sets = {"Imagenette": data / "imagenette/val", "Flowers": data / "flowers"}
    sets["MiniPlaces"] = ood_folders(data)["MiniPlaces"]
    for bundle in bundles:
        radius = Guard.load(bundle).manifest.provenance["hardened"]["radius"]
        effort = EvalConfig(limit=PHOTOS, attack_limit=PHOTOS, radii=(radius,))
        result = evaluate(
            bundle, data / "clothing/test", sets, ["certified"], effort, add_strong=False
        )
        print_table(
            [
                {
                    bundle.name: name or "Mean",
                    "Accepted": 100 * result.figures("natural", name).accepted_at_5.value,
                    f"Not proven at {radius}/255": 100
                    * result.figures("certified", name).accepted_at_5.value,
                    "At its own γ": 100 * result.figures("certified", name).accepted_at_gamma.value,
                }
                for name in [None, *sets]
            ]
        )
        print(f"Test photos rejected at its own γ: {result.id.rejected_at_gamma}\n")


def speed(data: Path, bundles: list[Path]) -> None:
    """From files to verdicts, the bundles taking turns."""
    photos = find_images(data / "clothing/test")
    guards = [Guard.load(bundle, "cpu") for bundle in ["clothing", *bundles]]

    def rate(guard: Guard) -> float:
        started = time.perf_counter()
        return len(list(guard.predict_many(photos))) / (time.perf_counter() - started)

    rates = np.median([[rate(guard) for guard in guards] for _ in range(TIMED_ROUNDS)], axis=0)
    pairs = zip(guards, rates, strict=True)
    print_table([{"Bundle": guard.manifest.name, "Photos a second": each} for guard, each in pairs])


def lookalikes(data: Path, work: list[Path]) -> None:
    """The cost lies in the share that the main score gives up, so a short hardening shows it."""
    clothing, rows = data / "clothing", []
    classes = sorted(folder.name for folder in (clothing / "train").iterdir())
    pool = tuple(sorted((data / TINY_IMAGENET).iterdir())[:POOL_CLASSES])
    for split in range(SPLITS):
        unseen, root = random.Random(split).sample(classes, UNSEEN), work[0] / f"split{split}"
        for name in classes:
            links = {"unseen": "train"} if name in unseen else {"seen": "train", "test": "test"}
            for folder, source in links.items():
                (root / folder).mkdir(parents=True, exist_ok=True)
                (root / folder / name).symlink_to((clothing / source / name).resolve())
        fit(None, root / "seen", root / "plain", preset="fast")
        config = HardenConfig(outliers=pool, steps=SHORT_STEPS)
        harden(root / "plain", root / "seen", root / "hardened", config)
        rows.append(row := {"Unseen": ", ".join(unseen)})
        for name in ("plain", "hardened"):
            result = evaluate(root / name, root / "test", [root / "unseen"])
            figures = result.figures("natural")
            row[f"{name}, at 5%"] = 100 * figures.accepted_at_5.value
            row[f"{name}, at γ"] = 100 * figures.accepted_at_gamma.value
            row[f"{name}, rejected"] = 100 * result.id.rejected_at_gamma.value
    print_table(rows)


def main() -> None:
    parts = {part.__name__: part for part in (proof, speed, lookalikes)}
    parser = argument_parser(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("paths", type=Path, nargs="+", help="bundles, or an empty work folder")
    arguments = parser.parse_args()
    parts[arguments.part](arguments.data, arguments.paths)


if __name__ == "__main__":
    main()
