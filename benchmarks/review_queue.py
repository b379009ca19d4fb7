"""How much richer in lookalikes the review queue is than the random sample.

Fits a bundle without some classes. Each of those in turn is mixed into traffic of fresh photos,
which goes through the server's collector and store at their default settings.
"""

import argparse
import random
import time
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from oodguard.bundle.files import FEATURES
from oodguard.folders import find_images
from oodguard.guard import Guard
from oodguard.server.serving.review.collector import Collector
from oodguard.server.serving.review.queue import Arrival
from oodguard.server.serving.review.store import ReviewStore
from oodguard.server.settings import Settings
from oodguard.server.state.database import Database
from oodguard_training.fitting.run import fit

OWN_PHOTOS, LOOKALIKES, ORDERS, IMAGES_A_SECOND = 950, 50, 3, 50
OWN = ""


def arrivals(guard: Guard, name: str, paths: list[Path]) -> list[Arrival]:
    rate = guard.calibration.reject_rate
    scored = (future.result() for future in guard.batcher.stream(paths))
    return [Arrival(guard.bundle, name, each, guard.verdict(each), rate) for each in scored]


def review(traffic: list[Arrival]) -> dict[str, float]:
    # The sample's expected share is the traffic's, which has no noise; so none is drawn.
    settings = Settings(review=True, review_sample_rate=0)
    with TemporaryDirectory() as state:
        store = ReviewStore(Database(Path(state)), settings.review_size, settings.review_queue_size)
        collector, began = Collector(store, settings), time.process_time()
        for start in range(0, len(traffic), IMAGES_A_SECOND):
            for arrival in traffic[start : start + IMAGES_A_SECOND]:
                collector.offer(arrival)
            collector.write()
        seconds = time.process_time() - began
        queue = [image for image in store.images(traffic[0].bundle.digest) if image.reason]
    slipped = sum(each.name != OWN and not each.verdict.rejected for each in traffic)
    return {
        "sample %": 100 * slipped / len(traffic),
        "queue %": 100 * mean(image.name != OWN for image in queue),
        **{
            f"{reason} %": 100 * mean(i.name != OWN for i in queue if i.reason == reason)
            for reason in store.queue_room
        },
        "queue size": len(queue),
        "ms an image": 1000 * seconds / len(traffic),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder for each class")
    parser.add_argument("--leave-out", nargs="+", required=True, metavar="CLASS")
    parser.add_argument("--classes", type=int, default=20, help="the most classes to fit")
    parser.add_argument("--train", type=int, default=80, help="photos of each class to fit on")
    parser.add_argument("--preset", default="fast")
    options, generator = parser.parse_args(), random.Random(1)
    folders = sorted(path for path in options.photos.resolve().iterdir() if path.is_dir())
    seen = [folder for folder in folders if folder.name not in options.leave_out]
    with TemporaryDirectory() as work:
        fresh = []
        for folder in generator.sample(seen, min(len(seen), options.classes)):
            generator.shuffle(paths := find_images(folder))
            (target := Path(work, "train", folder.name)).mkdir(parents=True)
            for index, path in enumerate(paths[: options.train]):
                (target / f"{index}{path.suffix}").symlink_to(path)
            fresh += paths[options.train :]
        fit(None, Path(work, "train"), Path(work, "bundle"), preset=options.preset)
        guard = Guard.load(Path(work, "bundle"))
        own, streams = arrivals(guard, OWN, generator.sample(fresh, OWN_PHOTOS)), []
        for name in options.leave_out:
            paths = generator.sample(find_images(options.photos / name), LOOKALIKES)
            mixed = own + arrivals(guard, name, paths)
            streams += [generator.sample(mixed, len(mixed)) for _ in range(ORDERS)]
        for title in ("with the bank", "without it"):
            results = [review(traffic) for traffic in streams]
            figures = (f"{key} {mean(each[key] for each in results):.1f}" for key in results[0])
            print(f"{title}: {', '.join(figures)}")
            (guard.bundle.path / FEATURES).unlink(missing_ok=True)


if __name__ == "__main__":
    main()
