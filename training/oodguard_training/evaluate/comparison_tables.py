"""A comparison of two bundles as tables and sentences, for the terminal and the report."""

from collections import Counter

from oodguard_training.evaluate.results import Change, Comparison, Evaluation, PairedFigure
from oodguard_training.evaluate.tables import AT_5, AT_GAMMA, Table

# Each figure's name, and whether more of it is better.
MEASURES = {
    "rejected_at_gamma": (f"Rejected {AT_GAMMA}", False),
    "accuracy": ("Accuracy", True),
    "end_to_end_at_gamma": ("End-to-end accuracy", True),
    "wrong_and_acted_on": ("Wrong and acted on", False),
    "accepted_at_gamma": (f"Accepted {AT_GAMMA}", False),
    "accepted_at_5": (f"Accepted {AT_5}", False),
    "auroc": ("AUROC", True),
}
LISTED_PHOTOS = 10


def names(evaluation: Evaluation, comparison: Comparison) -> tuple[str, str]:
    """Two versions of a model often have one name."""
    ours, theirs = evaluation.bundle, comparison.against
    if ours != theirs:
        return ours, theirs
    return f"{ours} {evaluation.digest[:6]}", f"{theirs} {comparison.digest[:6]}"


def comparison_tables(evaluation: Evaluation) -> list[Table]:
    if (comparison := evaluation.comparison) is None:
        return []
    ours, theirs = names(evaluation, comparison)
    header = ["Set", "Figure", "n", theirs, ours, "Change", ""]
    rows, previous = [], None
    for figure in comparison.figures:
        name, change = _set_name(figure.set, figure.is_id), figure.change
        rows.append(
            [
                "" if name == previous else name,
                MEASURES[figure.measure][0],
                str(figure.images),
                f"{100 * figure.against:.1f}",
                f"{100 * figure.bundle:.1f}",
                f"{100 * change.value:+.1f} ({100 * change.low:+.1f} to {100 * change.high:+.1f})",
                _finding(figure),
            ]
        )
        previous = name
    counts = Counter((each.set, each.is_id, each.change) for each in comparison.disagreements)
    sets = dict.fromkeys((figure.set, figure.is_id) for figure in comparison.figures)
    differing = [[_set_name(*key), *(str(counts[*key, each]) for each in Change)] for key in sets]
    return [
        Table(f"From {theirs} to {ours}, on the same clean photos, %", header, rows, 2),
        Table("Photos whose verdicts differ", ["Set", *(each.words for each in Change)], differing),
    ]


def listed_photos(evaluation: Evaluation) -> list[Table]:
    """A few of the photos, from each set and change in turn, for a terminal."""
    if not ((comparison := evaluation.comparison) and comparison.disagreements):
        return []
    turns: Counter[tuple[str, bool, Change]] = Counter()
    ranked = []
    for index, each in enumerate(comparison.disagreements):
        turns[key := (each.set, each.is_id, each.change)] += 1
        ranked.append((turns[key], index))
    chosen = sorted(index for _, index in sorted(ranked)[:LISTED_PHOTOS])
    rows = [
        [_set_name(each.set, each.is_id), each.name, str(each.against), str(each.bundle)]
        for each in (comparison.disagreements[index] for index in chosen)
    ]
    ours, theirs = names(evaluation, comparison)
    title = f"{len(rows)} of those {len(ranked)} photos; --json lists them all"
    return [Table(title, ["Set", "Photo", theirs, ours], rows, 4)]


def comparison_headlines(evaluation: Evaluation) -> list[str]:
    if (comparison := evaluation.comparison) is None:
        return []
    theirs, lines = names(evaluation, comparison)[1], []
    for finding in ("worse", "better"):
        found = [
            f"{MEASURES[each.measure][0]} ({each.set}) from {each.against:.1%} to {each.bundle:.1%}"
            for each in comparison.figures
            if _finding(each) == finding
        ]
        if found:
            lines.append(f"{finding.capitalize()} than {theirs}: {'; '.join(found)}.")
    return lines or [f"These photos show no difference from {theirs} that could not be chance."]


def _finding(figure: PairedFigure) -> str:
    if figure.change.low <= 0 <= figure.change.high:
        return ""
    return "better" if (figure.change.value > 0) == MEASURES[figure.measure][1] else "worse"


def _set_name(name: str, is_id: bool) -> str:
    return f"{name} (ID)" if is_id else name
