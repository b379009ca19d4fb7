"""What new classes make of the photos that a bundle knows by their embeddings alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oodguard.calibration.neighbours import Points
from oodguard.runtime.engine import Floats
from oodguard_training.guards.added_classes import AddedClasses


def not_taken_by(
    module: AddedClasses, examples: Mapping[str, Points], threshold: float
) -> set[str]:
    """The taught examples that no new class accepts."""
    return {
        name
        for name, point in examples.items()
        if scores_after(np.array([np.inf]), point[None], module).item() >= threshold
    }


def scores_after(scores: NDArray[Any], points: Points, module: AddedClasses) -> Floats:
    embeddings = torch.from_numpy(points)
    log_odds = module.log_odds(embeddings)
    return module.lowered(
        torch.tensor(scores.tolist()), log_odds, embeddings @ module.means
    ).numpy()


def answers_after(
    answers: NDArray[np.void], points: Points, module: AddedClasses
) -> NDArray[np.void]:
    """The old photos' answers, as the new bundle would give them."""
    odds, after = module.log_odds(torch.from_numpy(points)).double().exp().numpy(), answers.copy()
    top = answers["confidence"]
    after["score"] = scores_after(answers["score"], points, module)
    after["confidence"] = top * odds.max(1, initial=1) / (1 + top * odds.sum(1))
    after["wrong"] |= (odds > 1).any(1)
    return after
