"""Wall time by stage, where stages may run inside one another."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter


class Stopwatch:
    """Each moment counts for the innermost stage alone, so that the stages sum to the whole."""

    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._clock, self._since = clock, clock()
        self._stages: list[str] = []

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time a block, or as a decorator a function."""
        self._settle()
        self._stages.append(name)
        try:
            yield
        finally:
            self._settle()
            self._stages.pop()

    def drawing[Item](self, name: str, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items`, counting the time that each takes to arrive."""
        with self.stage(name):
            source = iter(items)
        while True:
            with self.stage(name):
                try:
                    item = next(source)
                except StopIteration:
                    return
            yield item

    def _settle(self) -> None:
        now = self._clock()
        if self._stages:
            self.seconds[self._stages[-1]] += now - self._since
        self._since = now
