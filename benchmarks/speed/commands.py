"""The other commands and routes, at the usual size and at ten times that, beside the limit.

    python -m benchmarks.speed.commands DATA WORK [--bundle PATH] [--only routes]

The limit is the time to decode the same images and run the graph on them. Commands are fresh
processes, so their start-up counts. The bundle must be one that `add-class` takes.
"""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from statistics import median

from PIL import Image, ImageOps

from benchmarks.speed import inputs, routes
from benchmarks.speed.client import LOOPBACK, request
from benchmarks.speed.figures import note, number, table
from benchmarks.speed.limit import Limit
from benchmarks.speed.processes import OODGUARD, run_timed, serve_oodguard
from benchmarks.speed.routes import Timing

PARTS = ("help", "routes", "evaluate", "add-class")
LARGE_SIZE = (1600, 1200)  # About ten times the pixels of a clothing photo.
SINGLE_PHOTOS, LARGE_PHOTOS = 60, 8
ADDED_PHOTOS = (30, 300)


def unseen_copies(paths: Sequence[Path], folder: Path) -> list[Path]:
    """Mirror the photos, since `evaluate` and recalibration refuse those that were fitted on."""
    copies = [folder / path.parent.name / f"{index}.jpg" for index, path in enumerate(paths)]
    for path, copy in zip(paths, copies, strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        with Image.open(path) as photo:
            ImageOps.mirror(photo).save(copy)
    return copies


def timed(what: str, size: str, least: float | None, *words: object, **variables: str) -> Timing:
    run = run_timed(*OODGUARD, *words, **variables)
    return Timing(f"`oodguard {what}`", size, run.seconds, least, run.peak_mb)


def help_pages(rounds: int) -> Iterator[Timing]:
    """Here the limit is the interpreter's own start."""
    bare = median(run_timed(sys.executable, "-c", "pass").seconds for _ in range(rounds))
    for words in ("--help", "serve --help", "fit --help", "train --help"):
        runs = [timed(words, "", bare, *words.split()) for _ in range(rounds)]
        yield sorted(runs, key=lambda run: run.seconds)[rounds // 2]


class Jobs:
    """What takes images, on one bundle. `counts` are the usual number of photos and ten times."""

    def __init__(self, data: Path, limit: Limit, scratch: Path, photos: int, seconds: float):
        self.data, self.limit, self.scratch, self.seconds = data, limit, scratch, seconds
        self.bundle, self.counts = limit.bundle, (photos, 10 * photos)
        originals = inputs.sample(data / inputs.CLOTHING, self.counts[-1])
        self.unseen = unseen_copies(originals, scratch / "unseen")
        self.photos = inputs.contents(self.unseen)
        limit.use(self.photos)
        self.rate = limit.rate(2 * seconds)

    def routes(self) -> Iterator[Timing]:
        variables = {
            "OODGUARD_ADMIN_TOKEN": routes.TOKEN,
            "OODGUARD_MODELS": str(self.bundle.parent),
        }
        server = serve_oodguard(self.bundle, request(self.photos[0]), **variables)
        with closing(server), server.awake() as port:
            yield from self._single_images(port)
            yield from routes.batches(port, self.photos, self.rate, self.seconds)
            url = f"--url=http://{LOOPBACK}:{port}"
            for count in self.counts:
                yield routes.recalibration(port, self.photos[:count], self.rate)
                folder = inputs.link_into(self.scratch / f"upload-{count}", self.unseen[:count])
                size, least = f"{count:,} photos", count / self.rate
                yield timed("recalibrate", size, least, "recalibrate", url, folder, **variables)
            yield from routes.without_images(port, self.seconds)
            yield timed("swap", "", None, "swap", url, self.bundle.name, **variables)

    def evaluate(self) -> Iterator[Timing]:
        sets = ("--id", self.scratch / "unseen", "--ood", self.data / inputs.FLOWERS)
        options = ("--family=natural", f"--report={self.scratch / 'report.html'}", "--device=cpu")
        for count in self.counts:
            words = ("evaluate", self.bundle, *sets, *options, f"--limit={count}")
            yield timed("evaluate", f"2 × {count:,} photos", 2 * count / self.rate, *words)

    def add_class(self) -> Iterator[Timing]:
        for count in ADDED_PHOTOS:
            daisies = inputs.sample(self.data / inputs.FLOWERS / "daisy", count)
            folder = inputs.link_into(self.scratch / f"new-{count}", daisies)
            words = ("add-class", self.bundle, folder, "-o", self.scratch / f"added-{count}")
            yield timed("add-class", f"{count:,} photos", count / self.rate, *words, "--device=cpu")

    def _single_images(self, port: int) -> Iterator[Timing]:
        images: dict[str, list[Image.Image]] = {
            "400 px": [Image.open(path) for path in self.unseen[:SINGLE_PHOTOS]],
            "1,600 px": [inputs.mosaic(self.unseen, LARGE_SIZE, n) for n in range(LARGE_PHOTOS)],
        }
        for kind, envelopes in (("JPEG", routes.JPEG_ENVELOPES), ("PNG", routes.PNG_ENVELOPES)):
            for size, each in images.items():
                files = [inputs.encode(image, kind) for image in each]
                yield from routes.single_images(
                    port, self.limit, envelopes, size, files, self.seconds
                )


def row(timing: Timing) -> dict[str, str]:
    note(f"{timing.what} {timing.size}")
    least = timing.limit_seconds
    return {
        "Command or route": timing.what,
        "Size": timing.size,
        "ms": number(1000 * timing.seconds),
        "Limit, ms": number(1000 * least) if least else "",
        "Times the limit": number(timing.seconds / least) if least else "",
        "Peak memory, MB": number(timing.peak_mb) if timing.peak_mb else "",
    }


def main() -> None:
    parser = inputs.argument_parser(__doc__, rounds=3)
    inputs.add_work_argument(parser)
    parser.add_argument("--bundle", type=inputs.absolute, help="else the preset fast, made in WORK")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--photos", type=int, default=100, help="the usual number")
    parser.add_argument("--seconds", type=float, default=1.5, help="of load on each route")
    arguments = parser.parse_args()

    rows = list(map(row, help_pages(arguments.rounds))) if "help" in arguments.only else []
    if parts := [part for part in arguments.only if part != "help"]:
        bundle = arguments.bundle or inputs.made_bundle(arguments.data, arguments.work, "fast")
        with tempfile.TemporaryDirectory() as scratch, closing(Limit(bundle)) as limit:
            jobs = Jobs(arguments.data, limit, Path(scratch), arguments.photos, arguments.seconds)
            by_name = {
                "routes": jobs.routes,
                "evaluate": jobs.evaluate,
                "add-class": jobs.add_class,
            }
            rows += [row(timing) for part in parts for timing in by_name[part]()]
    print(table(rows))


if __name__ == "__main__":
    main()
