"""Speed beside peers and beside the limit of decoding plus the graph. Needs Linux, and no load."""

import os

# Read on import, and inherited by every process that a benchmark starts.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# Taken before oodguard_training sets its own defaults for torch, which peers must not inherit.
ENVIRONMENT = dict(os.environ)
