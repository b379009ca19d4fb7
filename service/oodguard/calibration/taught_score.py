"""The taught score: how much an image is like the examples, and unlike the known classes.

One kernel ridge regression, with k(a, b) = exp(2 (cos(a, b) - 1)) on centred embeddings, predicts
"is an example" and each class. With each term in standard deviations over familiar photos,

    taught score = likeness to the examples - 0.4 strongest class + 0.5 the graph's OOD score
                   + 2 (the graph's score past 1.3) + 2 (the distance from the centre past 2).

All terms but the first keep the score's share of the reject rate at work against what was never
taught: the last two against far outliers. The kernel is taken against the examples and a few
training photos only (the subset of regressors), which bounds the cost of serving; every training
photo still shapes the weights.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from oodguard.calibration.embeddings import STORED_TYPE, Bank
from oodguard.calibration.neighbours import Points, unit
from oodguard.calibration.packed import Arrays

Doubles = NDArray[np.float64]

DECAY, PENALTY, JITTER = 2.0, 0.1, 1e-3
CLASS_WEIGHT, SCORE_WEIGHT = 0.4, 0.5
FAR_WEIGHT, SCORE_ONSET, DISTANCE_ONSET = 2.0, 1.3, 2.0
SPREAD_OF_SUM = 1.3
LEAST_SPREAD = 0.005
NEAR_ANCHORS, RANDOM_ANCHORS = 128, 128
# More classes than the anchors can stand for count as one.
MOST_CLASSES = RANDOM_ANCHORS // 2


@dataclass(frozen=True, eq=False)
class TaughtScore:
    """It has the scale of the graph's score. Every constant of it is stored, so that a later
    release gives a stored γ the same meaning."""

    centre: Points
    anchors: NDArray[np.float16]
    """The examples' embeddings, then some training photos'."""
    decay: Points
    weights: Points
    """[1 + classes, anchors]. The first row gives the likeness, in standard deviations."""
    mix: Doubles
    """The weights of the five terms, and the intercept."""
    onsets: Doubles

    @classmethod
    def fit(cls, bank: Bank, examples: Points, usual_scores: Doubles) -> tuple[Self, Doubles]:
        """Also return the likeness of each example, then each of the bank, were it left out.

        `usual_scores` are the graph's on familiar photos, and give the scale.
        """
        count, centre = len(examples), bank.points.mean(0)
        rows = np.concatenate([examples, bank.points]).astype(STORED_TYPE)
        directions = unit(rows.astype(np.float32) - centre)
        chosen = _anchor_rows(directions, count)
        kernel = np.exp(DECAY * (directions @ directions[chosen].T - 1), dtype=np.float64)
        labels = bank.labels if bank.labels.max() < MOST_CLASSES else np.zeros_like(bank.labels)
        targets = np.eye(labels.max() + 2)[np.concatenate([np.zeros(count, int), labels + 1])]

        gram = kernel.T @ kernel + PENALTY * kernel[chosen] + JITTER * np.eye(len(chosen))
        mapped = kernel @ np.linalg.inv(gram)
        weights = mapped.T @ targets
        leverage = np.vecdot(mapped, kernel).clip(max=0.999)
        left_out = targets - (targets - kernel @ weights) / (1 - leverage[:, None])

        likeness, strongest = left_out[count:, 0], left_out[count:, 1:].max(1)
        weights[:, 0] /= (spread := max(likeness.std(), LEAST_SPREAD))
        distances, scale = -bank.points @ centre, max(usual_scores.std(), 1e-9)
        spreads = [1, max(strongest.std(), LEAST_SPREAD), scale, scale, max(distances.std(), 1e-6)]
        slopes = np.array([1, -CLASS_WEIGHT, SCORE_WEIGHT, FAR_WEIGHT, FAR_WEIGHT])
        slopes *= scale / SPREAD_OF_SUM / np.array(spreads)
        means = np.array([likeness.mean() / spread, strongest.mean(), usual_scores.mean()])
        mix = np.append(slopes, means[2] - slopes[:3] @ means)
        onsets = np.array([means[2], distances.mean()])
        onsets += np.multiply([SCORE_ONSET, DISTANCE_ONSET], spreads[3:])
        decay, stored = np.array(DECAY, np.float32), weights.T.astype(np.float32, order="C")
        return cls(centre, rows[chosen], decay, stored, mix, onsets), left_out[:, 0] / spread

    def to_arrays(self) -> Arrays:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def directions(self) -> Points:
        return self.centred(self.anchors)

    def centred(self, embeddings: NDArray[Any]) -> Points:
        return unit(unit(embeddings.astype(np.float32)) - self.centre)

    def outputs(self, embeddings: NDArray[Any]) -> Points:
        """The likeness, then each class's strength."""
        kernel = np.exp(self.decay * (self.centred(embeddings) @ self.directions.T - 1))
        outputs: Points = kernel @ self.weights.T
        return outputs

    def paired(self, embeddings: NDArray[Any], scores: NDArray[Any]) -> Doubles:
        """Two rows: the graph's `scores`, and the taught ones."""
        outputs = self.outputs(embeddings)
        distances = -unit(embeddings.astype(np.float32)) @ self.centre
        taught = self.mixed(outputs[:, 0], outputs[:, 1:].max(1), scores, distances)
        return np.array([scores, taught], np.float64)

    def mixed(self, likeness: Any, strongest: Any, score: Any, distance: Any) -> Any:
        """Plain arithmetic, so that it serves for numbers, arrays and tensors alike."""
        score_onset, distance_onset = self.onsets.tolist()
        past = [(each + abs(each)) / 2 for each in (score - score_onset, distance - distance_onset)]
        terms = zip(self.mix.tolist(), (likeness, strongest, score, *past, 1), strict=True)
        return sum(weight * term for weight, term in terms)

    def of_one(self, embedding: Points, score: float) -> tuple[float, float, Points]:
        """The taught score, the likeness in it, and the cosine to each anchor.

        This runs for every request. `vecdot` wakes no BLAS threads, unlike a matrix product.
        """
        point = embedding / (_length(embedding) or 1)
        offset, distance = point - self.centre, -float(np.vecdot(point, self.centre))
        cosines = np.vecdot(self.directions, offset / (_length(offset) or 1))
        likeness, *classes = np.vecdot(self.weights, np.exp(self.decay * (cosines - 1))).tolist()
        return self.mixed(likeness, max(classes), score, distance), likeness, cosines


def _length(vector: Points) -> float:
    return math.sqrt(np.vecdot(vector, vector))


def _anchor_rows(directions: Points, examples: int) -> NDArray[np.intp]:
    """The examples, the training photos that come nearest to one, and some at random."""
    nearness = (directions[examples:] @ directions[:examples].T).max(1)
    near, rest = np.split(examples + np.argsort(-nearness), [NEAR_ANCHORS])
    spread = np.random.default_rng(0).permutation(rest)[:RANDOM_ANCHORS]
    return np.concatenate([np.arange(examples), near, spread])
