"""The figures as tables of plain text, which the terminal and the report both show."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from textwrap import fill

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from oodguard_training.evaluate.config import Family
from oodguard_training.evaluate.results import CONVENTION, AttackRow, Evaluation, Row
from oodguard_training.metrics import Estimate

AT_5, AT_GAMMA = "at 5% ID rejected", "at γ"
NARROW_CELL = 11


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1


def main_tables(evaluation: Evaluation) -> list[Table]:
    tables = [
        _inside(evaluation),
        adversarial_table(evaluation.adversarial),
        _details(evaluation),
        _overview(evaluation),
    ]
    return [table for table in tables if table.rows]


def class_table(evaluation: Evaluation) -> Table:
    rows = [
        [one.name, str(one.images), _percent(one.accuracy), _percent(one.rejected_at_gamma)]
        for one in evaluation.id.classes
    ]
    return Table("ID images by class, %", ["Class", "n", "Accuracy", "Rejected at γ"], rows)


def attack_table(evaluation: Evaluation) -> Table:
    rows = [
        [str(row.condition), ", ".join(f"{name} {n}" for name, n in row.accepted_by.items())]
        for row in evaluation.ood
        if row.ood_set is None and row.condition.family in (Family.CORRUPTION, Family.STRONG)
    ]
    title = f"OOD images accepted {AT_5}, by what gave each its lowest score"
    return Table(title, ["Family", "Images of the sets in the mean"], rows, 2)


def headlines(evaluation: Evaluation) -> list[str]:
    """The main figures at γ, in plain sentences."""
    clean, lines = evaluation.id, []
    if clean.accuracy:
        lines.append(f"It labels {clean.accuracy.value:.1%} of the ID images correctly.")
    lines.append(f"It rejects {clean.rejected_at_gamma.value:.1%} of the ID images.")
    if wrong := clean.wrong_among_accepted:
        lines.append(f"Of those that it accepts, {wrong.value:.1%} have the wrong label.")
    natural = [
        row for row in evaluation.ood if row.ood_set and row.condition.family == Family.NATURAL
    ]
    if shares := [f"{row.figures.accepted_at_gamma.value:.1%} of {row.ood_set}" for row in natural]:
        lines.append(f"It lets in {', '.join(shares)}.")
    return lines


def footnotes(evaluation: Evaluation) -> list[str]:
    """What a reader needs in order to interpret the tables."""
    effort = evaluation.effort
    lines = [
        CONVENTION,
        f"The bundle's γ is {evaluation.gamma:.6g}; {evaluation.threshold_at_5:.6g} is the lowest "
        f"threshold that rejects at most 5% of these ID images. Seed {effort.seed}.",
    ]
    if comparison := evaluation.comparison:
        lines.append(
            f"The other bundle's γ is {comparison.gamma:.6g}. Changes are in points, with paired "
            "intervals, and are called better or worse where the interval leaves out 0. Wrong and "
            "acted on is the share of all ID images that get a wrong label and are neither "
            "rejected nor uncertain."
        )
    if len(evaluation.sets_in_mean) > 1:
        lines.append(f"The mean is unweighted, over {', '.join(evaluation.sets_in_mean)}.")
    if evaluation.strong_members:
        settings = f"queries: {effort.queries}"
        if len(evaluation.strong_members) > 1:
            settings = f"steps: {effort.steps}, restarts: {effort.restarts}, {settings}"
        members = ", ".join(evaluation.strong_members)
        lines.append(f"strong is each image's worst result from: {members} ({settings}).")
    if any(row.condition.family is Family.CERTIFIED for row in evaluation.ood):
        lines.append(
            "certified counts every image that is not proven rejected within the radius. No attack "
            "can get more accepted, so the truth lies between strong and certified."
        )
    if any(row.areas_are_upper_bounds for row in evaluation.ood):
        lines.append("≤: strong stops at acceptance, so its AUROC and AUPR are upper bounds.")
    return lines


def print_evaluation(evaluation: Evaluation, console: Console, more: Sequence[Table] = ()) -> None:
    for table in [*main_tables(evaluation), *more]:
        print_table(table, console)
    for line in footnotes(evaluation):
        console.print(Text(line, style="dim"))
    for note in evaluation.notes:
        console.print(Text(note, style="yellow"))


def print_table(table: Table, console: Console) -> None:
    shown = _for_terminal(table, narrow=False)
    unbounded = console.options.update_width(10 * console.width)
    if console.measure(shown, options=unbounded).maximum > console.width:
        shown = _for_terminal(table, narrow=True)
    console.print(Text(table.title, style="bold"), shown, "")


def _for_terminal(table: Table, *, narrow: bool) -> RichTable:
    """A narrow table breaks lines between words, where Rich would break them inside numbers."""

    def text(cell: str) -> Text:
        # Text, not str: names of folders and classes must never be read as Rich markup.
        return Text(
            fill(cell, NARROW_CELL, break_long_words=False, break_on_hyphens=False)
            if narrow
            else cell
        )

    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0 if narrow else 1))
    for index, heading in enumerate(table.header):
        is_text = index < table.text_columns
        shown.add_column(text(heading), justify="left" if is_text else "right", overflow="fold")
    for row in table.rows:
        shown.add_row(*map(text, row))
    return shown


def adversarial_table(attacks: Sequence[AttackRow]) -> Table:
    def cell(value: float | None) -> str:
        return "too few" if value is None else f"{100 * value:.1f}"

    header = ["Attack", "Triples", "LID, known", "LID, unknown"]
    header += ["Mahalanobis, known", "Mahalanobis, unknown", "Bundle's score"]
    rows = [[r.attack, str(r.triples), *map(cell, r.auroc.values())] for r in attacks]
    title = (
        "Adversarial examples told from clean and noisy photos, AUROC %; unknown is tuned on FGSM"
    )
    return Table(title, header, rows)


def _overview(evaluation: Evaluation) -> Table:
    by_set: dict[str | None, list[str]] = {}
    for row in _shown_rows(evaluation):
        cells = by_set.setdefault(row.ood_set, [_set_name(row)])
        cells.append(f"{100 * row.figures.accepted_at_5.value:.1f}")
    conditions = list(dict.fromkeys(str(row.condition) for row in evaluation.ood))
    rows = list(by_set.values()) if len(conditions) > 1 else []
    return Table(f"Overview: OOD accepted {AT_5}, %", ["Set", *conditions], rows)


def _details(evaluation: Evaluation) -> Table:
    rows, previous = [], None
    for row in _shown_rows(evaluation):
        figures, bound = row.figures, "≤" if row.areas_are_upper_bounds else ""
        family, previous = "" if row.condition == previous else str(row.condition), row.condition
        accepted = [_percent(figures.accepted_at_5), _percent(figures.accepted_at_gamma)]
        areas = [bound + _percent(figures.auroc), bound + _percent(figures.aupr)]
        rows.append([family, _set_name(row), str(row.images), *accepted, *areas])
    header = ["Family", "Set", "n", f"Accepted {AT_5}", f"Accepted {AT_GAMMA}", "AUROC", "AUPR"]
    return Table("OOD images, %", header, rows, text_columns=2)


def _inside(evaluation: Evaluation) -> Table:
    clean = evaluation.id
    measures = [
        ("Accuracy", clean.images, clean.accuracy, clean.accuracy),
        ("End-to-end accuracy", clean.images, clean.end_to_end_at_5, clean.end_to_end_at_gamma),
        ("Rejected", clean.images, clean.rejected_at_5, clean.rejected_at_gamma),
        *(
            (f"Rejected, {one.condition}", one.images, one.rejected_at_5, one.rejected_at_gamma)
            for one in evaluation.forced_rejections
        ),
    ]
    rows = [
        [name, str(images), _percent(at_5), _percent(at_gamma)]
        for name, images, at_5, at_gamma in measures
        if at_5 and at_gamma
    ]
    accepted = round(clean.images * (1 - clean.rejected_at_gamma.value))
    certain = round(accepted * (1 - clean.uncertain.value)) if clean.uncertain else 0
    rows += [
        [name, str(images), "", _percent(at_gamma)]
        for name, images, at_gamma in [
            ("Wrong among accepted", accepted, clean.wrong_among_accepted),
            ("Uncertain among accepted", accepted, clean.uncertain),
            ("Wrong among certain", certain, clean.wrong_among_certain),
        ]
        if at_gamma
    ]
    return Table(f"ID images ({clean.name}), %", ["", "n", AT_5, AT_GAMMA], rows)


def _shown_rows(evaluation: Evaluation) -> list[Row]:
    """Every row but a mean over one set, which would only repeat it."""
    has_mean = len(evaluation.sets_in_mean) > 1
    return [row for row in evaluation.ood if row.ood_set is not None or has_mean]


def _set_name(row: Row) -> str:
    return "Mean" if row.ood_set is None else row.ood_set


def _percent(estimate: Estimate) -> str:
    value, low, high = (f"{100 * x:.1f}".replace("100.0", "100") for x in astuple(estimate))
    return f"{value} ({low}-{high})"
