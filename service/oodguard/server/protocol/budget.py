"""Bounds on what the server holds at once, in one process or across several."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from oodguard.errors import OverloadedError

LONGEST_PAUSE_SECONDS = 0.01


class Usage:
    """A sum with one term for each process, which no other process writes.

    So it needs no lock between them, which a killed one could leave taken.
    """

    def __init__(self) -> None:
        self._terms, self._own = memoryview(bytearray(8)).cast("q"), 0

    def share(self, terms: memoryview, own: int) -> None:
        """Count in shared memory from now on. Nothing may be in use yet."""
        self._terms, self._own = terms, own

    @property
    def used(self) -> int:
        return sum(self._terms)

    def _take(self, amount: int, capacity: int) -> bool:
        # Adding first keeps two processes from both taking the last of it.
        self._terms[self._own] += amount
        if sum(self._terms) <= capacity:
            return True
        self.give_back(amount)
        return False

    def give_back(self, amount: int) -> None:
        self._terms[self._own] -= amount


class Budget(Usage):
    """Refuses at once when spent: waiting would only hide the queue in the sockets.

    It is used on the event loop only.
    """

    def __init__(self, capacity: int, refusal: str) -> None:
        super().__init__()
        self.capacity, self._refusal = capacity, refusal

    def check(self, amount: int) -> None:
        if sum(self._terms) + amount > self.capacity:
            raise OverloadedError(self._refusal)

    def take(self, amount: int) -> None:
        if not self._take(amount, self.capacity):
            raise OverloadedError(self._refusal)

    def account(self) -> _Account:
        """Its block gets a function that takes from the budget. All it took returns on exit."""
        return _Account(self)


class _Account:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._taken = budget, 0

    def __enter__(self) -> Callable[[int], None]:
        return self._take

    def __exit__(self, *_: object) -> None:
        self._budget.give_back(self._taken)

    def _take(self, amount: int) -> None:
        self._budget.take(amount)
        self._taken += amount


class Gate(Usage):
    """Makes a thread wait until there is room."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity, self._lock = capacity, threading.Lock()

    @contextmanager
    def hold(self, amount: int) -> Iterator[None]:
        amount = min(amount, self._capacity)
        while True:
            with self._lock:
                if self._take(amount, self._capacity):
                    break
            time.sleep(random.uniform(0, LONGEST_PAUSE_SECONDS))
        try:
            yield
        finally:
            with self._lock:
                self.give_back(amount)
