"""The parts of `oodguard train`: recipes, data, augmentation, mining and the loop."""
