"""Importing torch and its like without the garbage collector's work on them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """What is made in the block is never searched for cycles, then or at exit.

    The libraries make a million objects that last as long as the process does.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
