"""The serving benchmark's throughput as a small figure: a panel for each case."""

from collections.abc import Mapping
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.speed.cases import CASES, FORM_NAMES
from benchmarks.speed.figures import number
from benchmarks.speed.results import OURS, CaseResult

OUR_COLOUR, PEER_COLOUR, INK = "#1f6feb", "#b4bcc6", "#424a53"
COLUMNS = 2
STYLE = {"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "oodguard"}


def draw(results: Mapping[str, CaseResult], file: Path) -> None:
    # Panels with as many bars share a row.
    names = sorted(results, key=lambda name: -len(results[name].servers))
    rows = [names[at : at + COLUMNS] for at in range(0, len(names), COLUMNS)]
    heights = [len(results[row[0]].servers) for row in rows]
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type,unused-ignore]
        figure = Figure((8, 0.5 + 0.55 * len(rows) + 0.19 * sum(heights)), layout="constrained")
        grid = figure.add_gridspec(len(rows), COLUMNS, height_ratios=heights)
        for index, name in enumerate(names):
            panel = figure.add_subplot(grid[divmod(index, COLUMNS)])
            _draw_case(panel, CASES[name].title, results[name])
        figure.supxlabel(
            f"Requests a second on {results[names[0]].cores} cores of "
            f"{results[names[0]].processor}: median and range.\n"
            "Dashed: decoding and our graph alone, with no HTTP.",
            fontsize=8,
            color=INK,
        )
        figure.savefig(file, dpi=160, metadata={"Date": None} if file.suffix == ".svg" else None)


def _draw_case(panel: Axes, title: str, result: CaseResult) -> None:
    limit, labels = median(result.limit), []
    for row, (name, own) in enumerate(result.servers.items()):
        labels.append(f"{name.split()[0]}, {FORM_NAMES[own.form]}" if own.form else name)
        panel.barh(row, own.capacity, 0.7, color=OUR_COLOUR if name == OURS else PEER_COLOUR)
        panel.hlines(row, min(own.rates), max(own.rates), color=INK, linewidth=1)
        panel.annotate(
            number(own.capacity),
            (max(own.rates), row),
            (4, 0),
            textcoords="offset points",
            va="center",
            bbox={"facecolor": "white", "linewidth": 0, "pad": 1},
        )
    panel.axvline(limit, color=INK, linestyle="--", linewidth=0.8)
    widest = max(limit, *(max(own.rates) for own in result.servers.values()))
    panel.set(xlim=(0, 1.2 * widest), ylim=(len(labels) - 0.5, -0.5), xticks=[])
    panel.set_yticks(range(len(labels)), labels)
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    panel.set_title(title, loc="left", fontsize=9, fontweight="bold")
