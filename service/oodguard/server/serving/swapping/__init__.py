"""What a swap would change, and carrying a recalibration over to the new model."""
