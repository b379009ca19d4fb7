"""Teaching, comparing, explaining, the audit and each kind of source, by processor time.

    python -m benchmarks.speed.photo_jobs DATA WORK [--bundle PATH] [--only teach sources]

Each runs at the usual size and at ten times that, as a fresh command and as a call in a process
that has its imports. The limit is what `Guard.predict_many` takes for as many photos.
"""

import csv
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow
import pyarrow.parquet

from benchmarks.speed import inputs
from benchmarks.speed.commands import unseen_copies
from benchmarks.speed.figures import note, number, table
from benchmarks.speed.fit_times import processor_seconds
from benchmarks.speed.processes import OODGUARD, run_timed
from oodguard import Guard
from oodguard.sources import find_photos
from oodguard.teaching.offline import teach_bundle
from oodguard_training.data.audit import audit
from oodguard_training.data.dataset import read_dataset
from oodguard_training.data.loading import run_graph
from oodguard_training.data.photos import pixel_batches
from oodguard_training.evaluate import evaluate
from oodguard_training.evaluate.report import write_evaluation_report
from oodguard_training.options import JobConfig

PARTS = ("teach", "compare", "explain", "audit", "sources")
TAUGHT_PHOTOS = 5


@dataclass(frozen=True)
class Job:
    title: str
    judged: int
    """How many times a photo goes through a graph."""
    call: Callable[[], object]
    words: Sequence[object] = ()


def seconds_of(call: Callable[[], object]) -> float:
    before = processor_seconds()
    call()
    return processor_seconds() - before


def write_sources(paths: Sequence[Path], folder: Path) -> dict[str, Path]:
    """The same labelled photos in each form."""
    sources = {
        "a folder": inputs.link_into(folder / "photos", paths),
        "CSV": folder / "photos.csv",
        "a zip": folder / "photos.zip",
        "Parquet": folder / "photos.parquet",
    }
    labels = [path.parent.name for path in paths]
    with sources["CSV"].open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *zip(paths, labels, strict=True)])
    with zipfile.ZipFile(sources["a zip"], "w", zipfile.ZIP_DEFLATED) as archive:
        for path in paths:
            archive.write(path, f"{path.parent.name}/{path.name}")
    columns = {"image": inputs.contents(paths), "label": labels}
    pyarrow.parquet.write_table(pyarrow.table(columns), sources["Parquet"])
    return sources


class Jobs:
    """At one size: `scale` times the usual."""

    def __init__(self, data: Path, guard: Guard, scratch: Path, photos: int, scale: int) -> None:
        self.data, self.guard, self.scratch, self.scale = data, guard, scratch, scale
        self.bundle, self.count = guard.bundle.path, photos * scale
        self.originals = inputs.sample(data / inputs.CLOTHING, self.count)
        self.unseen = unseen_copies(self.originals, scratch / "unseen")

    def teach(self) -> Iterator[Job]:
        roses = inputs.sample(self.data / inputs.FLOWERS / "roses", TAUGHT_PHOTOS * self.scale)
        folder = inputs.link_into(self.scratch / "roses", roses)
        call = partial(teach_bundle, self.bundle, folder, self.scratch / "called", device="cpu")
        words = ("teach", self.bundle, folder, "-o", self.scratch / "taught")
        yield Job("`teach`", len(roses), call, words)

    def compare(self) -> Iterator[Job]:
        yield self._evaluation("against", self.bundle, 4 * self.count)

    def explain(self) -> Iterator[Job]:
        examples = inputs.link_into(self.scratch / "fitted", self.originals)
        yield self._evaluation("examples", examples, 3 * self.count)

    def audit(self) -> Iterator[Job]:
        """It has no command of its own. Reading the photos and their features counts."""
        spec = self.guard.manifest.input

        def call() -> object:
            dataset = read_dataset(self.scratch / "unseen", spec)
            batches = pixel_batches(dataset.train, spec, "Extracting features")
            points = run_graph(self.guard.engine, batches)["embedding"]
            return audit(dataset, lambda _: points, JobConfig())

        yield Job("The audit", self.count, call)

    def sources(self) -> Iterator[Job]:
        for kind, source in write_sources(self.unseen, self.scratch / "sources").items():
            call = partial(self.predict, source)
            yield Job(f"`predict` on {kind}", self.count, call, ("predict", self.bundle, source))

    def predict(self, source: Path) -> object:
        return list(self.guard.predict_many(find_photos(source)))

    def _evaluation(self, option: str, value: Path, judged: int) -> Job:
        flowers = inputs.sample(self.data / inputs.FLOWERS, self.count)
        own, foreign = self.scratch / "unseen", inputs.link_into(self.scratch / option, flowers)
        report = self.scratch / "report.html"

        def call() -> None:
            evaluation = evaluate(self.bundle, own, [foreign], device="cpu", **{option: value})
            write_evaluation_report(evaluation, report)

        words = ("evaluate", self.bundle, "--id", own, "--ood", foreign, f"--{option}", value)
        more = ("--family=natural", f"--report={report}")
        return Job(f"`evaluate --{option}`", judged, call, (*words, *more))


def row(job: Job, seconds_a_photo: float) -> dict[str, str]:
    command = partial(run_timed, *OODGUARD, *job.words, "--device=cpu")
    cells = {
        "Job": job.title,
        "Photos judged": f"{job.judged:,}",
        "Limit": number(job.judged * seconds_a_photo),
        "In Python": number(seconds_of(job.call)),
        "As a command": number(seconds_of(command)) if job.words else "",
    }
    note(", ".join(cells.values()))
    return cells


def main() -> None:
    parser = inputs.argument_parser(__doc__, rounds=1)
    inputs.add_work_argument(parser)
    parser.add_argument("--bundle", type=inputs.absolute, help="else the preset fast, made in WORK")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--photos", type=int, default=20, help="the usual number in a set")
    given = parser.parse_args()
    guard = Guard.load(given.bundle or inputs.made_bundle(given.data, given.work, "fast"), "cpu")

    rows = []
    for scale in (10, 1) * given.rounds:  # The larger first, as it gives the limit.
        with tempfile.TemporaryDirectory() as scratch:
            jobs = Jobs(given.data, guard, Path(scratch), given.photos, scale)
            if scale > 1:
                limit = seconds_of(partial(jobs.predict, jobs.scratch / "unseen")) / jobs.count
            rows += [row(job, limit) for part in given.only for job in getattr(jobs, part)()]
    print("Processor seconds.\n")
    print(table(sorted(rows, key=lambda each: (each["Job"], len(each["Photos judged"])))))


if __name__ == "__main__":
    main()
