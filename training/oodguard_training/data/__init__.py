"""Photos on disk as data sets: sources, the reader, splits, outlier pools and caches."""
