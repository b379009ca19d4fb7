"""Checks of the CUDA path, for whoever has a GPU. See `python -m benchmarks.gpu --help`."""

import benchmarks.speed  # noqa: F401  (switches telemetry off)
