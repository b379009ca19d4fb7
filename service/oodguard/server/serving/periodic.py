"""Work that the server repeats in the background."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from oodguard.errors import OodguardError
from oodguard.server.monitoring.logs import log, logger

STOP_SECONDS = 2


@dataclass
class PeriodicTask:
    """A failure is logged once, not at every try, and the task goes on."""

    name: str
    seconds: float
    work: Callable[[], object]
    working: bool = True

    def repeat(self, stop: threading.Event) -> None:
        while not stop.wait(self.seconds):
            try:
                self.work()
            except Exception as error:
                if self.working:
                    trace = None if isinstance(error, OodguardError) else error
                    logger.log(logging.ERROR, "%s failed: %s", self.name, error, exc_info=trace)
                self.working = False
            else:
                if not self.working:
                    log(f"{self.name} works again", logging.WARNING)
                self.working = True


@contextmanager
def running(tasks: Sequence[PeriodicTask]) -> Iterator[None]:
    """Give each task a thread, so that loading a model never delays a new γ."""
    stop = threading.Event()
    threads = [
        threading.Thread(target=task.repeat, args=[stop], name=task.name, daemon=True)
        for task in tasks
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join(STOP_SECONDS)
