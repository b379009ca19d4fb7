"""Serve an image classifier that can say "I don't know"."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# onnxruntime reads this once, as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from oodguard.guard import Guard, Verdict

__all__ = ["Guard", "Verdict"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that `oodguard --help` does not wait for the engine.
    if name in __all__:
        return getattr(import_module("oodguard.guard"), name)
    raise AttributeError(f"module 'oodguard' has no attribute {name!r}")
