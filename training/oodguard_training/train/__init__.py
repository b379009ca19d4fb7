"""`oodguard train`: a network trained to classify photos and reject outliers."""
