"""Streams of decoded photos: every core decodes, and only a few photos are in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from oodguard.errors import ImageError
from oodguard.images import InputSpec, Pixels, decode
from oodguard.runtime.batcher import submit_ahead
from oodguard.runtime.engine import Engine, Floats
from oodguard.runtime.machine import usable_cores
from oodguard_training.progress import track

Item = TypeVar("Item")
Result = TypeVar("Result")


def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], ahead: int = 64
) -> Iterator[Result]:
    """Map in order on all cores, at most `ahead` items ahead of the reader."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        for future in submit_ahead(lambda item: pool.submit(function, item), items, ahead):
            yield future.result()


def read_pixels(path: Path, spec: InputSpec) -> Pixels:
    try:
        return decode(path, spec)
    except ImageError as error:
        raise ImageError(f"{path}: {error}") from error


def pixel_batches(
    paths: Sequence[Path], spec: InputSpec, description: str, size: int = 16
) -> Iterator[Pixels]:
    """Yield uint8 [N, H, W, 3] batches of photos that are known to be readable."""
    read = partial(read_pixels, spec=spec)
    decoded = track(parallel_map(read, paths, 2 * size), description, len(paths))
    while batch := list(islice(decoded, size)):
        yield np.stack(batch)


def run_graph(engine: Engine, batches: Iterable[Pixels]) -> tuple[Floats, Floats]:
    """Return the served logits and scores of all batches, using every core."""
    logits, scores = zip(*parallel_map(engine.run, batches, 2 * engine.streams), strict=True)
    return np.concatenate(logits), np.concatenate(scores)
