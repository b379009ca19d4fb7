"""Where the ATOM benchmarks find their sets, and how they print a row."""

import argparse
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from oodguard_training.evaluate import Evaluation
from oodguard_training.train.recipe import Recipe, paper_recipe

TINY_IMAGENET = Path("tiny/tiny-imagenet-200/train")
OVERLAP = Path(__file__).with_name("atom_overlap.txt")
OOD_SETS = {"MiniPlaces": "places/data/images/val", "Textures": "textures", "MNIST": "mnist/test"}
CONDITIONS = {
    "Natural": ("natural", None),
    "Corruption": ("corruption", None),
    "L∞": ("linf", None),
    "Compositional": ("compositional", None),
    "Strong 2/255": ("strong", 2),
    "Strong 8/255": ("strong", 8),
}


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the sets that docs/atom-results.md lays out")
    return parser


def ood_folders(data: Path) -> dict[str, Path]:
    return {name: data / folder for name, folder in OOD_SETS.items()}


def tiny_overlap(work: Path) -> Path:
    """The list for a pool of Tiny ImageNet alone: a list may name no folder that its pool lacks."""
    work.mkdir(parents=True, exist_ok=True)
    (work / "overlap.txt").write_text(OVERLAP.read_text().partition("# CIFAR-100")[0])
    return work / "overlap.txt"


def paper_objective(recipe: Recipe) -> Recipe:
    """The paper's batch, mining, attack and augmentation, with our optimiser and schedule.

    Its own SGD schedule needs far more steps than these budgets, and would be a weaker rival.
    """
    paper = paper_recipe("atom", classes=10, photos=50_000)
    kept = ("batch_size", "outliers", "outlier_weight", "mining", "attack", "augmentation")
    theirs = {name: getattr(paper, name) for name in kept}
    return replace(recipe, round_steps=32, redrawn=0.0, **theirs)


def accepted(evaluation: Evaluation, ood_set: str | None = None) -> dict[str, float]:
    """OOD accepted at 5% ID rejected, in percent, for one set or the mean."""
    return {
        title: 100 * evaluation.figures(family, ood_set, radius).accepted_at_5.value
        for title, (family, radius) in CONDITIONS.items()
    }


def table_row(cells: Iterable[object]) -> str:
    texts = (f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    return f"| {' | '.join(texts)} |"


def print_table(rows: list[dict[str, object]]) -> None:
    print(table_row(rows[0]), table_row("---" for _ in rows[0]), sep="\n")
    for row in rows:
        print(table_row(row.values()))
    print()
