"""The deployed model and what goes on around it: dispatch, thresholds, traffic and review."""
