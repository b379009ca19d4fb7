"""Offline tools that make and measure bundles. They need the extra `train`."""

import os
from typing import TYPE_CHECKING

import oodguard  # noqa: F401  (switches onnxruntime's telemetry off before anything imports it)

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Hub mirrors set a vast timeout to mean none, and httpcore2 2.19 overflows above 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
# Threads that spin while they wait make torch ten times slower on a machine with other work.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Without huge pages, half of a large training step on a CPU goes on page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

if TYPE_CHECKING:
    from oodguard_training.fitting.run import fit

__all__ = ["fit"]


def __getattr__(name: str) -> object:
    # Imported on first use: the CLI loads this package even where torch is not installed.
    if name == "fit":
        from oodguard_training.fitting.run import fit

        return fit
    raise AttributeError(f"module 'oodguard_training' has no attribute {name!r}")
