"""`oodguard fit --detector mahalanobis` beside timm and pytorch-ood, and a refit.

    python -m benchmarks.speed.fitting DATA [--preset fast]

Every run is a fresh process on the same photos, with the backbone already downloaded. oodguard
starts each round with an empty cache, which its refit then finds warm.
"""

import re
import tempfile
from collections import defaultdict
from pathlib import Path

from huggingface_hub import constants, hf_hub_download

from benchmarks.speed import inputs
from benchmarks.speed.figures import note, ratios, spread, table
from benchmarks.speed.processes import OODGUARD, Finished, run_timed
from benchmarks.speed.tuning import torch_fit_command
from oodguard.folders import find_images
from oodguard.runtime.machine import usable_cores
from oodguard_training.fitting.config import PRESETS, PresetName

TARGET = 2
# The hub's cache would else follow XDG_CACHE_HOME, and the backbone be downloaded again.
MODEL_CACHE = {"HF_HOME": constants.HF_HOME, "HF_HUB_OFFLINE": "1"}


def fit_ours(photos: Path, preset: PresetName, bundle: Path, cache: Path) -> tuple[Finished, float]:
    """The run, and the seconds of it that went on export."""
    command = (*OODGUARD, "fit", photos, "-o", bundle, f"--preset={preset}", "--device=cpu")
    run = run_timed(*command, "--detector=mahalanobis", XDG_CACHE_HOME=str(cache), **MODEL_CACHE)
    note(run.output)
    [export] = re.findall(r"Exporting took ([\d.]+) s", run.errors)
    return run, float(export)


def main() -> None:
    parser = inputs.argument_parser(__doc__, rounds=1)
    parser.add_argument("--preset", choices=["fast", "balanced", "best"], default="fast")
    parser.add_argument("--photos", type=int, help="a sample of this many, in place of all")
    parser.add_argument(
        "--loader-workers",
        type=int,
        nargs="+",
        default=[0, usable_cores()],
        help="the peer runs with each, and its fastest counts",
    )
    arguments = parser.parse_args()
    preset, folder = arguments.preset, arguments.data / inputs.CLOTHING
    paths = inputs.sample(folder, arguments.photos) if arguments.photos else find_images(folder)
    hf_hub_download(f"timm/{PRESETS[preset].backbone}", "model.safetensors")
    inputs.contents(paths)  # So that whoever goes first does not pay for the disk.

    peers = {f"timm and pytorch-ood, {n} loader workers": n for n in arguments.loader_workers}
    runs: dict[str, list[tuple[Finished, float]]] = defaultdict(list)
    for turn in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            photos = inputs.link_into(scratch / "photos", paths)
            for title, workers in peers.items():
                note(f"Round {turn + 1}: {title}")
                command = (*torch_fit_command(preset, "mahalanobis"), photos, scratch / "peer.pt")
                run = run_timed(*command, f"--loader-workers={workers}", **MODEL_CACHE)
                runs[title].append((run, 0))
            for index, title in enumerate(("`oodguard fit`", "`oodguard fit` again")):
                note(f"Round {turn + 1}: {title}")
                bundle = scratch / f"bundle-{index}"
                runs[title].append(fit_ours(photos, preset, bundle, scratch / "cache"))

    totals = {title: [run.seconds for run, _ in each] for title, each in runs.items()}
    aside = {title: [run.seconds - export for run, export in each] for title, each in runs.items()}
    best_peer = min((totals[title] for title in peers), key=sum)
    print(f"Preset {preset}, {len(paths):,} photos, {usable_cores()} cores.\n")
    rows = [
        {
            "Run": title,
            "Seconds": spread(totals[title]),
            "Less export": spread(aside[title]),
            "Speed-up": spread(ratios(best_peer, totals[title])),
            f"Less export (target {TARGET})": spread(ratios(best_peer, aside[title])),
            "Main process's peak, MB": spread([run.peak_mb for run, _ in each]),
        }
        for title, each in runs.items()
    ]
    print(table(rows))


if __name__ == "__main__":
    main()
