"""Offline tools that make and measure bundles. They need the extra `train`."""

import os

import oodguard  # noqa: F401  (switches onnxruntime's telemetry off before anything imports it)

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Threads that spin while they wait make torch ten times slower on a machine with other work.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
