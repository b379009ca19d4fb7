"""Both sides of γ on messy folders, under default settings.

    python -m benchmarks.messy.run --clothing DIR --flowers DIR --eth80 DIR --far DIR DIR DIR

Every row is a whole run of the command's own code, and its figures are from fresh photos.
"""

import argparse
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.messy import folders
from benchmarks.messy.folders import JUNK_SHARE, Sets, draw, linked
from oodguard import Guard
from oodguard.errors import UsageError
from oodguard.folders import find_images
from oodguard_training import fit
from oodguard_training.fitting.add_class import add_class
from oodguard_training.progress import say
from tests.support.processes import Server, oodguard

PHOTOS, FRESH, FAR_OF_EACH = 300, 200, 40
UNSEEN = ("dress", "hat", "shorts")

Row = tuple[str, dict[str, float]]


class Trial:
    """One seed's photos, and a folder to work in."""

    def __init__(self, sets: Sets, preset: str, seed: int, work: Path) -> None:
        self.sets, self.preset, self.seed, self.work = sets, preset, seed, work
        self.random = random.Random(seed)
        clothing = draw(sets.clothing, PHOTOS + FRESH + 600, self.random)
        self.photos, self.spare = clothing[:PHOTOS], clothing[PHOTOS + FRESH :]
        self.fresh = clothing[PHOTOS : PHOTOS + FRESH]
        self.flowers = [path for _, path in draw(sets.flowers, 200, self.random)]
        far = [path for each in sets.far for _, path in draw(each, 2 * FAR_OF_EACH, self.random)]
        self.far, self.junk = far[::2], far[1::2]

    def fitted(self, data: Path, **options):
        summary = fit(None, data, f"{data}.bundle", preset=self.preset, seed=self.seed, **options)
        return summary, Guard(summary.bundle)

    def both_sides(self, data: Path, fresh: list[Path], far: list[Path]) -> dict[str, float]:
        summary, guard = self.fitted(data)
        aside = len(summary.dataset.found("junk", "wrong label")) / len(find_images(data))
        figures = {"fresh rejected": rejected(guard, fresh), "far accepted": accepted(guard, far)}
        return figures | {"set aside": aside}

    def rows(self, *, bursts_only: bool = False) -> Iterator[Row]:
        work, generator, fresh = self.work, self.random, paths(self.fresh)
        far = self.far + self.flowers[:FAR_OF_EACH]
        data = folders.bursts(work / "bursts", self.photos[:120], generator)
        yield "Bursts", self.both_sides(data, fresh, far)
        if bursts_only:
            return
        yield "Clean clothing", self.both_sides(linked(work / "clean", self.photos), fresh, far)
        train, other_objects = folders.objects(self.sets.eth80, generator)
        yield (
            "ETH-80 by subfolder",
            self.both_sides(linked(work / "eth", train), other_objects, far),
        )

        count = round(JUNK_SHARE * PHOTOS)
        mislabelled = folders.with_wrong_labels(self.photos, generator)
        data = linked(
            work / "flowers", folders.with_junk(mislabelled, self.flowers[-count:], generator)
        )
        yield "Flowers as junk, wrong labels", self.both_sides(data, fresh, self.flowers[:120])
        junk = generator.sample(self.junk + self.flowers[-FAR_OF_EACH:], count)
        data = linked(work / "mixed", folders.with_junk(mislabelled, junk, generator))
        yield "Mixed junk, wrong labels", self.both_sides(data, fresh, far)
        yield "The same shots with a stain", self.stains()
        yield from self.with_unseen_classes()

    def stains(self) -> dict[str, float]:
        shirts = self.random.sample(find_images(self.sets.clothing / "shirt"), 100)
        summary, guard = self.fitted(
            folders.stained(self.work / "stains", shirts[:60], self.random)
        )
        fresh = folders.stained(self.work / "fresh-stains", shirts[60:], self.random)
        labels = [each.label for each in guard.predict_many(find_images(fresh / "stained"))]
        return {
            "fresh rejected": rejected(guard, find_images(fresh)),
            "dropped as copies": len(summary.dataset.found("copy", "label conflict")) / 120,
            "stains found": labels.count("stained") / len(labels),
        }

    def with_unseen_classes(self) -> Iterator[Row]:
        known = [each for each in self.photos if each[0] not in UNSEEN]
        fresh = [path for name, path in self.fresh if name not in UNSEEN]
        unseen = [path for name, path in self.spare + self.fresh if name in UNSEEN]
        summary, guard = self.fitted(linked(self.work / "known", known))
        ungrouped = self.fitted(linked(self.work / "plain", known), groups=False, keep_all=True)[1]
        for title, each in (("Seven classes", guard), ("The same, with no audit", ungrouped)):
            yield (
                title,
                {
                    "fresh rejected": rejected(each, fresh),
                    "unseen accepted": accepted(each, unseen),
                },
            )
        yield from self.additions(
            guard, fresh, [path for name, path in self.spare if name == "dress"]
        )

        server = Server(summary.bundle.path, self.work / "state", self.work / "server.log")
        try:
            for title, photos in (("unknown products", unseen), ("known products", fresh)):
                folder = linked(self.work / title, [("", path) for path in photos[:183]])
                options = (f"--url={server.url}", f"--state={server.state}", "--dry-run")
                stopped = "--force" in oodguard("recalibrate", folder, *options).stderr
                yield f"recalibrate on {title}", {"stopped": stopped}
        finally:
            server.kill()

    def additions(self, old: Guard, fresh: list[Path], dresses: list[Path]) -> Iterator[Row]:
        sunflowers = self.random.sample(find_images(self.sets.flowers / "sunflowers"), 126)
        others = [path for path in self.flowers if path.parent.name != "sunflowers"][:120]
        new = [("sunflower", path) for path in sunflowers[:26]]
        before, far_before = list(old.predict_many(fresh)), accepted(old, self.far)
        for title, folder in (("as a class", "dress"), ("among them", "sunflower")):
            data = linked(self.work / folder, new + [(folder, path) for path in dresses[:3]])
            title = f"add-class, 26 sunflowers and 3 dresses {title}"
            try:
                guard = Guard(add_class(old.bundle.path, data, f"{data}.bundle").bundle)
            except UsageError as error:
                yield title, {"refused by name": "dress has 3" in str(error)}
                continue
            pairs = list(zip(before, guard.predict_many(fresh), strict=True))
            yield (
                title,
                {
                    "sunflowers rejected": rejected(guard, sunflowers[26:]),
                    "other flowers accepted": accepted(guard, others),
                    "rise in far accepted": accepted(guard, self.far) - far_before,
                    "old labels changed": np.mean([was.label != now.label for was, now in pairs]),
                    "fall in confidence": np.mean(
                        [was.confidence - now.confidence for was, now in pairs]
                    ),
                },
            )


def paths(photos: folders.Labelled) -> list[Path]:
    return [path for _, path in photos]


def rejected(guard: Guard, photos: list[Path]) -> float:
    return float(np.mean([verdict.rejected for verdict in guard.predict_many(photos)]))


def accepted(guard: Guard, photos: list[Path]) -> float:
    return 1 - rejected(guard, photos)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("clothing", "flowers", "eth80"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--far", type=Path, nargs="+", required=True)
    parser.add_argument("--presets", nargs="+", default=["fast", "best"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--bursts-only", action="store_true", help="One row, for slow presets.")
    given = parser.parse_args()
    sets = Sets(given.clothing, given.flowers, given.eth80, given.far)
    print("| Preset | Folder | Figure | Mean, % | By seed |")
    for preset in given.presets:
        results = defaultdict(list)
        for seed in given.seeds:
            with tempfile.TemporaryDirectory() as work:
                trial = Trial(sets, preset, seed, Path(work))
                for title, figures in trial.rows(bursts_only=given.bursts_only):
                    say(f"{preset}, seed {seed}: {title}: {figures}")
                    for name, share in figures.items():
                        results[title, name].append(100 * share)
        for (title, name), shares in results.items():
            each = ", ".join(f"{share:.1f}" for share in shares)
            print(f"| {preset} | {title} | {name} | {np.mean(shares):.1f} | {each} |", flush=True)


if __name__ == "__main__":
    main()
