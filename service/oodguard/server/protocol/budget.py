"""Bounds on what the server holds at once. They are used on the event loop only."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from oodguard.errors import OverloadedError


class Budget:
    """Refuses at once when spent: waiting would only hide the queue in the sockets."""

    def __init__(self, capacity: int, refusal: str) -> None:
        self.capacity, self.used, self._refusal = capacity, 0, refusal

    def check(self, amount: int) -> None:
        if self.used + amount > self.capacity:
            raise OverloadedError(self._refusal)

    @contextmanager
    def account(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes from the budget. All it took returns on exit."""
        taken = 0

        def take(amount: int) -> None:
            nonlocal taken
            self.check(amount)
            self.used += amount
            taken += amount

        try:
            yield take
        finally:
            self.used -= taken
