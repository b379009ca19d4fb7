"""Ways to change an image so that a guard judges it wrongly."""
