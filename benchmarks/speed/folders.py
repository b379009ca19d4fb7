"""`oodguard predict` on a folder and `Guard.predict_many` on a list, beside the limit.

    python -m benchmarks.speed.folders DATA [--bundle PATH] [--photos 300]

Each runs as a fresh process on one photo, on --photos and on ten times that. The first run is the
start-up time, which is taken off the others.
"""

import json
import sys
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.speed import inputs
from benchmarks.speed.figures import note, ratios, spread, table
from benchmarks.speed.limit import Limit
from benchmarks.speed.processes import OODGUARD, ROOT, Finished, run_timed

LIMIT_TARGET = 0.9
LIST_PROGRAM = """
import sys
from oodguard import Guard, Verdict
from oodguard.folders import find_images

outcomes = Guard.load(sys.argv[1], "cpu").predict_many(find_images(sys.argv[2]))
print(sum(isinstance(outcome, Verdict) for outcome in outcomes))
"""


def judge_folder(bundle: Path, folder: Path) -> tuple[Finished, int]:
    run = run_timed(*OODGUARD, "predict", bundle, folder, "--format=jsonl", "--device=cpu")
    return run, sum("rejected" in json.loads(line) for line in run.output.splitlines())


def judge_list(bundle: Path, folder: Path) -> tuple[Finished, int]:
    run = run_timed(sys.executable, "-c", LIST_PROGRAM, bundle, folder)
    return run, int(run.output)


WAYS = {"`oodguard predict`": judge_folder, "`Guard.predict_many`": judge_list}


def main() -> None:
    parser = inputs.argument_parser(__doc__, rounds=3)
    parser.add_argument("--bundle", type=inputs.absolute, default=ROOT / "models" / "clothing")
    parser.add_argument("--photos", type=int, default=300)
    parser.add_argument("--seconds", type=float, default=5, help="for the limit, in each round")
    arguments = parser.parse_args()
    counts = (1, arguments.photos, 10 * arguments.photos)
    paths = inputs.sample(arguments.data / inputs.CLOTHING, counts[-1])

    runs: dict[tuple[str, int], list[Finished]] = defaultdict(list)
    limits = []
    with tempfile.TemporaryDirectory() as scratch, closing(Limit(arguments.bundle)) as limit:
        folders = {n: inputs.link_into(Path(scratch, str(n)), paths[:n]) for n in counts}
        limit.use(inputs.contents(paths))
        for turn in range(arguments.rounds):
            note(f"Round {turn + 1}")
            limits.append(limit.rate(arguments.seconds))
            for way, judge in WAYS.items():
                for count, folder in folders.items():
                    run, judged = judge(arguments.bundle, folder)
                    if judged != count:
                        raise SystemExit(f"{way} judged {judged} of {count} photos.")
                    runs[way, count].append(run)

    rows = []
    for way in WAYS:
        starts = [run.seconds for run in runs[way, 1]]
        for count in counts[1:]:
            rates = [(count - 1) / (run.seconds - median(starts)) for run in runs[way, count]]
            rows.append(
                {
                    "Way": way,
                    "Photos": f"{count:,}",
                    "Start-up, s": spread(starts),
                    "Photos a second after it": spread(rates),
                    f"To the limit (target {LIMIT_TARGET:g})": spread(ratios(rates, limits)),
                    "Peak memory, MB": spread([run.peak_mb for run in runs[way, count]]),
                }
            )
    print(table([*rows, {"Way": "Decode and graph", "Photos a second after it": spread(limits)}]))


if __name__ == "__main__":
    main()
