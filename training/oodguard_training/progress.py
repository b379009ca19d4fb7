"""Progress on standard error: a bar on a terminal, and an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from oodguard.text import printable

LOG_EVERY_SECONDS = 15


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def track[Item](items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Yield `items`, showing how many of `total` are done and the time left."""
    if sys.stderr.isatty():
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True, markup=False)) as bar:
            yield from bar.track(items, total, description=description)
        return
    say(f"{description}: {total} to do")
    started = logged = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - logged >= LOG_EVERY_SECONDS:
            logged = now
            left = (now - started) / done * (total - done)
            say(f"{description}: {done}/{total}, about {left:.0f} s left")


class Stopwatch:
    """Adds up the time spent inside its `with` blocks."""

    seconds = 0.0

    def __enter__(self) -> None:
        self._started = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.monotonic() - self._started

    def excluding[Item, Result](
        self, function: Callable[[Item], Result]
    ) -> Callable[[Item], Result]:
        """`function`, with its time taken off, for a call inside a `with` block."""

        def untimed(argument: Item) -> Result:
            started = time.monotonic()
            result = function(argument)
            self.seconds -= time.monotonic() - started
            return result

        return untimed

    def each[Item](self, items: Iterator[Item]) -> Iterator[Item]:
        """Yield `items`, timing only their making."""
        while True:
            with self:
                item = next(items, None)
            if item is None:
                return
            yield item
