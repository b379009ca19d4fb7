"""Changes to batches of images: corruptions, augmentation, and the mining of outliers."""
