"""Unseen classes accepted against requests a second, for each preset and its peers.

    python -m benchmarks.unseen_plot RESULTS docs/presets.png --serving WORK
    python -m benchmarks.unseen_plot RESULTS docs/presets.png --rate fast 207 100 --rate ...

RESULTS is the folder that `benchmarks.unseen --save` wrote, and WORK that of
`benchmarks.speed.serving`. Every peer is drawn at the rate of the best PyTorch server there.
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from benchmarks.speed import results as serving
from benchmarks.speed.plot import INK, OUR_COLOUR, PEER_COLOUR
from benchmarks.unseen import OURS, SERVED_PEER, Figures, best_peer, mean_of
from oodguard_training.fitting.config import PRESETS

Rates = dict[str, tuple[float, float]]
"""For each preset, our requests a second and the peer's."""


def served_rates(work: Path) -> Rates:
    rates = {}
    for preset in PRESETS:
        if (file := work / "results" / f"{preset}.json").exists():
            case = serving.CaseResult.model_validate_json(file.read_text())
            ours, theirs = (case.servers[name] for name in (serving.OURS, case.best_peer("A")))
            rates[preset] = ours.capacity, theirs.capacity
    return rates


def draw(figures: dict[str, Figures], rates: Rates, file: Path) -> None:
    figure = Figure((6.5, 3.8), layout="constrained")
    panel = figure.add_subplot()
    lines = {
        "oodguard": (lambda _: OURS, 0, OUR_COLOUR),
        "PyTorch and pytorch-ood: its best detector": (best_peer, 1, INK),
        "PyTorch and pytorch-ood: KNN, k = 1": (lambda _: SERVED_PEER, 1, PEER_COLOUR),
    }
    for label, (detector, side, colour) in lines.items():
        points = [(rates[name][side], means[detector(means)][0]) for name, means in figures.items()]
        panel.plot(*zip(*points, strict=True), "o-", color=colour, label=label, linewidth=1)
    for name, means in figures.items():
        point = (rates[name][0], means[OURS][0])
        panel.annotate(name, point, (5, -12), textcoords="offset points", color=OUR_COLOUR)
    panel.set(
        xscale="log",
        ylim=(0, 100),
        xlabel="Requests a second over HTTP",
        ylabel="Unseen classes accepted, % (lower is better)",
    )
    panel.margins(x=0.08)
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    panel.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    panel.xaxis.set_minor_formatter(NullFormatter())
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, loc="upper left")
    figure.savefig(file, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path)
    parser.add_argument("--serving", type=Path, metavar="WORK")
    parser.add_argument(
        "--rate",
        nargs=3,
        action="append",
        default=[],
        metavar=("PRESET", "OURS", "PEER"),
        help="Requests a second, for a preset that WORK lacks.",
    )
    given = parser.parse_args()
    rates = {preset: (float(ours), float(theirs)) for preset, ours, theirs in given.rate}
    rates |= served_rates(given.serving) if given.serving else {}
    figures = {
        preset: mean_of(json.loads(file.read_text()))
        for preset in PRESETS
        if (file := given.results / f"{preset}.json").exists()
    }
    if not figures:
        parser.error(f"{given.results} holds no figures of `benchmarks.unseen --save`.")
    if missing := [preset for preset in figures if preset not in rates]:
        parser.error(f"No rate for {', '.join(missing)}: give --serving or --rate.")
    print("| Preset | Unseen accepted | Requests a second | In PyTorch |")
    for preset, means in figures.items():
        ours, theirs = rates[preset]
        print(f"| {preset} | {means[OURS][0]:.1f} | {ours:.1f} | {theirs:.1f} |")
    draw(figures, rates, given.plot)


if __name__ == "__main__":
    main()
