"""The parts of `oodguard evaluate`: its settings, image sets, families, results and their views."""
