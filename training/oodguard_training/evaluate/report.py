"""The evaluation as one HTML file, with its plots and sample images inside."""

from collections import Counter
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from oodguard.images import Pixels
from oodguard.thumbnails import thumbnail_uri
from oodguard_training.evaluate import tables
from oodguard_training.evaluate.comparison_tables import comparison_headlines, comparison_tables
from oodguard_training.evaluate.config import Family
from oodguard_training.evaluate.results import (
    Condition,
    Disagreement,
    Evaluation,
    IdFigures,
    Outcome,
)
from oodguard_training.metrics import PAPER_REJECT_RATE, acceptance_curve
from oodguard_training.reporting import figure_uri, write_report

ID_COLOUR = "#b8c0cc"
BINS = 50


def write_evaluation_report(evaluation: Evaluation, path: Path) -> None:
    with rc_context({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
        plots = {
            name: figure_uri(_plot(evaluation, outcomes))
            for name, outcomes in evaluation.evidence.outside.items()
        }
        risks = figure_uri(_risk_coverage(evaluation.id)) if evaluation.id.risk_coverage else None
    write_report(
        path,
        "evaluation.html",
        evaluation=evaluation,
        tables=[
            *comparison_tables(evaluation),
            *reversed(tables.main_tables(evaluation)),
            tables.attack_table(evaluation),
            tables.class_table(evaluation),
        ],
        footnotes=tables.footnotes(evaluation),
        headlines=tables.headlines(evaluation) + comparison_headlines(evaluation),
        disagreements=_disagreements(evaluation),
        plots=plots,
        risks=risks,
        thumbnail=thumbnail_uri,
    )


def _disagreements(evaluation: Evaluation) -> dict[str, list[tuple[Disagreement, Pixels]]]:
    """The pictured ones, under a heading for each set and change."""
    everything = evaluation.comparison.disagreements if evaluation.comparison else ()
    counts = Counter((each.set, each.is_id, each.change) for each in everything)
    galleries = {}
    for key in sorted(counts, key=lambda key: (not key[1], key)):
        name, is_id, change = key
        shown = [
            (each, pixels)
            for each, pixels in evaluation.evidence.disagreements
            if (each.set, each.is_id, each.change) == key
        ]
        side = "ID" if is_id else "OOD"
        galleries[f"{side}, {name}: {change.words.lower()}, {len(shown)} of {counts[key]}"] = shown
    return galleries


def _plot(evaluation: Evaluation, outcomes: dict[Condition, Outcome]) -> Figure:
    """No name of a set or class is drawn: the page shows those, as escaped text."""
    id_scores = evaluation.evidence.inside[Condition(Family.NATURAL)].scores
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    spread, curves = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)

    pooled = np.concatenate([id_scores, *(outcome.scores for outcome in outcomes.values())])
    # The far tails are gathered in the end bins, so that one wild score cannot flatten the plot.
    low, high = np.quantile(pooled, [0.002, 0.998])
    edges = np.histogram_bin_edges([low, high], BINS)

    ridges = [("ID, clean", ID_COLOUR, id_scores)]
    for index, (condition, outcome) in enumerate(outcomes.items()):
        ridges.append((str(condition), f"C{index}", outcome.scores))
        rejected, accepted = acceptance_curve(id_scores, outcome.scores)
        curves.plot(100 * rejected, 100 * accepted, color=f"C{index}")
    for floor, (_, colour, scores) in enumerate(reversed(ridges)):
        counts = np.histogram(scores.clip(low, high), edges)[0]
        heights = floor + 0.85 * counts / counts.max()
        spread.stairs(heights, edges, baseline=floor, fill=True, color=colour)
    spread.set_yticks(np.arange(len(ridges)) + 0.3, [name for name, _, _ in reversed(ridges)])
    spread.axvline(evaluation.gamma, color="black", linewidth=1, label="γ")
    _mark_paper_rate(spread, evaluation.threshold_at_5)
    spread.set(xlabel="OOD score")
    figure.legend(loc="outside upper left", ncols=2, frameon=False)
    _mark_paper_rate(curves, float(100 * PAPER_REJECT_RATE))
    curves.set(xlabel="ID rejected, %", ylabel="OOD accepted, %", xlim=(-1, 100), ylim=(-1, 101))
    return figure


def _risk_coverage(inside: IdFigures) -> Figure:
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(*(100 * np.array(inside.risk_coverage).T))
    if inside.uncertain and (wrong := inside.wrong_among_certain):
        answered = (1 - inside.rejected_at_gamma.value) * (1 - inside.uncertain.value)
        axes.plot(100 * answered, 100 * wrong.value, "ko", label="neither rejected nor uncertain")
        axes.legend(frameon=False)
    axes.set(xlabel="ID images answered, most confident first, %", ylabel="Wrong, %", xlim=(0, 100))
    axes.set_ylim(bottom=0)
    return figure


def _mark_paper_rate(axes: Axes, position: float) -> None:
    axes.axvline(position, color="black", linewidth=1, linestyle=":", label="5% ID rejected")
