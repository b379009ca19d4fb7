"""Importing torch and its like without the garbage collector's work on them."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """What is made in the block is never searched for cycles, then or at exit.

    The libraries make a million objects that last as long as the process does.
    """
    gc.disable()
    # torch imports Triton for a compiler that no command uses. Frozen, it reports leaks at exit.
    hidden = sys.modules.setdefault("triton", None) is None  # type: ignore[arg-type]
    logging.getLogger("torch.utils.flop_counter").setLevel(logging.ERROR)  # it would say so
    try:
        yield
    finally:
        if hidden:
            del sys.modules["triton"]
            gc.freeze()
        gc.enable()
