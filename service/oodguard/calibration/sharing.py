"""One threshold for two scores: ood_score = max(first, second + offset).

The offset gives the second score its share of the reject rate. Of the calibration photos that γ
may reject, it takes those with the highest second scores, and the first score takes the rest from
the others. These are Tukey's statistically equivalent blocks, so the reject rate has the same
distribution as under a threshold on one score.
"""

import numpy as np
from numpy.typing import NDArray


def sharing_offset(pairs: NDArray[np.floating], blocks: int, share: float) -> float:
    """For a γ just above the `blocks`-th highest calibration score. `pairs` has a row a score."""
    if blocks < 2:  # Nothing can be shared, so the two scores compete as they are.
        return 0.0
    own = min(max(1, round(share * blocks)), blocks - 1)
    first, second = pairs[:, np.argsort(-pairs[1], kind="stable")]
    return float(np.sort(first[own:])[own - blocks] - second[own - 1])
