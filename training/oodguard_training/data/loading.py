"""Work on every core, with only a few items in memory at a time."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from oodguard.images import Pixels
from oodguard.runtime.batcher import submit_ahead
from oodguard.runtime.engine import Engine, Floats
from oodguard.runtime.machine import usable_cores


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], ahead: int = 64
) -> Iterator[Result]:
    """Map in order on all cores, at most `ahead` items ahead of the reader."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        for future in submit_ahead(lambda item: pool.submit(function, item), items, ahead):
            yield future.result()


def run_graph(engine: Engine, batches: Iterable[Pixels]) -> dict[str, Floats]:
    """Return the graph's outputs for all batches, using every core."""
    parts = list(parallel_map(engine.outputs, batches, 2 * engine.streams))
    return {name: np.concatenate([part[name] for part in parts]) for name in engine.output_names}


def run_spread(engine: Engine, pixels: Pixels) -> dict[str, Floats]:
    """As `run_graph`, for images that are all at hand."""
    return run_graph(engine, np.array_split(pixels, min(len(pixels), engine.streams)))
