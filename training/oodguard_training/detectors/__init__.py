"""OOD scores on a frozen network, one a file. A larger score is more out-of-distribution."""

# By module and class, so that the command line can list them without importing torch.
DETECTORS = {
    "auto": "auto:Auto",
    "msp": "msp:MaxSoftmax",
    "energy": "energy:Energy",
    "odin": "odin:Odin",
    "knn": "knn:NearestNeighbour",
    "lid": "lid:LocalIntrinsicDimensionality",
    "vim": "vim:VirtualLogit",
    "mahalanobis": "mahalanobis:Mahalanobis",
    "relative-mahalanobis": "relative_mahalanobis:RelativeMahalanobis",
    "generative": "mahalanobis:Generative",
    "mahalanobis-plain": "mahalanobis_plain:PlainMahalanobis",
    "mahalanobis-ensemble": "mahalanobis_ensemble:MahalanobisEnsemble",
    "mahalanobis-preprocessed": "mahalanobis_preprocessed:Preprocessed",
    "mahalanobis-full": "mahalanobis_preprocessed:PreprocessedEnsemble",
}
