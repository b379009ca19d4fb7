"""`fit` and `add-class`: a classifier head and an OOD score on a frozen network."""
