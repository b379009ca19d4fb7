"""`oodguard evaluate`: how a bundle does on clean, corrupted and attacked images."""

from importlib import import_module
from typing import TYPE_CHECKING

from oodguard_training.evaluate.config import EvalConfig, Family

if TYPE_CHECKING:
    from oodguard_training.evaluate.run import Evaluation, evaluate

Effort = EvalConfig  # The name that the manual's example has.

__all__ = ["Effort", "EvalConfig", "Evaluation", "Family", "evaluate"]


def __getattr__(name: str) -> object:
    # Imported on first use: the CLI loads this package even where torch is not installed.
    if name in __all__:
        return getattr(import_module(f"{__name__}.run"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
