"""OOD scores on a frozen network, one a file. A larger score is more out-of-distribution."""
