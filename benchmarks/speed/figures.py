"""Statistics, arrival times, and how they are printed."""

import math
import random
import sys
from collections.abc import Mapping, Sequence
from statistics import median


def percentile(values: Sequence[float], percent: int) -> float:
    """By nearest rank, so that the result is a value that was seen."""
    return sorted(values)[max(1, math.ceil(percent * len(values) / 100)) - 1]


def poisson_arrivals(rate: float, seconds: float, seed: int) -> list[float]:
    """Poisson arrival times, given their count: a short run then has exactly the stated rate."""
    count = max(1, round(rate * seconds))
    draw = random.Random(seed)
    return sorted(draw.uniform(0, count / rate) for _ in range(count))


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Round by round, which cancels slow drift in the machine's speed."""
    return [above / below for above, below in zip(numerators, denominators, strict=True)]


def number(value: float) -> str:
    size = abs(value)
    return f"{value:,.{0 if size >= 100 else 1 if size >= 10 else 2}f}"


def spread(values: Sequence[float]) -> str:
    """The median, and the range if there is more than one value."""
    middle = number(median(values))
    if len(values) == 1:
        return middle
    return f"{middle} ({number(min(values))} to {number(max(values))})"


def table(rows: Sequence[Mapping[str, object]]) -> str:
    """Markdown, with the rows' keys as headings and a blank where a row lacks one."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    cells = [[str(row.get(heading, "")) for heading in headings] for row in rows]
    lines = [headings, ["---"] * len(headings), *cells]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def note(message: str) -> None:
    """Progress goes to standard error, so that standard output is Markdown alone."""
    print(message, file=sys.stderr, flush=True)
