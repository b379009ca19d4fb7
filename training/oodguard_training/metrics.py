"""How well scores separate OOD images from ID images, with 95% intervals.

A larger score is more OOD, and an image is rejected when `score >= threshold`. "Accepted" is the
share of OOD images let through: the FPR of the ATOM paper, for which ID is the positive class.
OpenOOD's FPR95 is another point of the curve, the ID share rejected when 95% of OOD is caught.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import optimize, special

Scores = NDArray[np.float64]

PAPER_REJECT_RATE = Fraction(5, 100)
CONFIDENCE = 0.95
RESAMPLES = 400
_TAILS = ((1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2)


@dataclass(frozen=True)
class Estimate:
    """A figure between 0 and 1, and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Detection:
    """The figures of one OOD set, or their unweighted mean over several."""

    accepted_at_5: Estimate
    accepted_at_gamma: Estimate
    auroc: Estimate
    aupr: Estimate


@dataclass(frozen=True)
class Paired:
    """Two models' figures on the same images. `change` is the first less the second, -1 to 1."""

    first: float
    second: float
    change: Estimate


def share(flags: ArrayLike) -> Estimate:
    """The share of true flags, with its Clopper-Pearson interval."""
    values = np.asarray(flags, dtype=bool)
    return _binomial(float(values.mean()), values.size)


def paper_threshold(id_scores: ArrayLike) -> float:
    """The lowest threshold that rejects at most 5% of these scores. Ties can make it fewer."""
    return _paper_threshold(_ascending(id_scores))


def auroc(id_scores: ArrayLike, ood_scores: ArrayLike) -> float:
    """The chance that an OOD image scores above an ID image, a tie counting as half."""
    return _auroc(_ascending(id_scores), _ascending(ood_scores))


def aupr(id_scores: ArrayLike, ood_scores: ArrayLike) -> float:
    """Average precision at finding OOD images, were they as common as ID images.

    Weighting the two sides equally puts chance at 0.5 whatever the sizes of the sets.
    """
    return _aupr(_ascending(id_scores), _ascending(ood_scores))


def acceptance_curve(id_scores: ArrayLike, ood_scores: ArrayLike) -> tuple[Scores, Scores]:
    """The ID share rejected and the OOD share accepted, at every threshold from high to low."""
    inside, outside = _ascending(id_scores), _ascending(ood_scores)
    thresholds = np.append(np.union1d(inside, outside), np.inf)[::-1]
    return 1 - _below(inside, thresholds), _below(outside, thresholds)


def risk_coverage(
    wrong: NDArray[np.bool_], confidences: Scores, images: int
) -> tuple[tuple[float, float], ...]:
    """The share of `images` answered, and of those wrong, at up to 100 cuts on confidence."""
    errors = wrong[np.argsort(-confidences, kind="stable")].cumsum()
    counts = np.linspace(len(wrong), 0, min(len(wrong), 100), endpoint=False).astype(int)[::-1]
    return tuple((int(count) / images, float(errors[count - 1] / count)) for count in counts)


def detection(
    id_scores: ArrayLike, ood_sets: Sequence[ArrayLike], gamma: float, seed: int = 0
) -> Detection:
    """Every figure for one OOD set, or the mean over several that share the ID images.

    The bootstrap redraws the ID images too, so it covers the luck of the 5% threshold.
    """
    inside, outsides = _ascending(id_scores), [_ascending(scores) for scores in ood_sets]
    random = np.random.default_rng(seed)

    def redraw(scores: Scores) -> Scores:
        return np.sort(random.choice(scores, len(scores)))

    resampled = [
        _figures(redraw(inside), [redraw(outside) for outside in outsides])
        for _ in range(RESAMPLES)
    ]
    at_5, area, precision = (
        Estimate(float(value), float(min(low, value)), float(max(high, value)))
        for value, low, high in zip(
            _figures(inside, outsides), *np.quantile(resampled, _TAILS, axis=0), strict=True
        )
    )
    # An unweighted mean of shares varies at most as one share of this many images does.
    images = len(outsides) ** 2 / sum(1 / len(outside) for outside in outsides)
    # A bootstrap alone would claim certainty when no image, or every image, is accepted.
    exact = _binomial(at_5.value, images)
    at_gamma = float(np.mean([_below(outside, gamma) for outside in outsides]))
    return Detection(
        accepted_at_5=Estimate(at_5.value, min(at_5.low, exact.low), max(at_5.high, exact.high)),
        accepted_at_gamma=_binomial(at_gamma, images),
        auroc=area,
        aupr=precision,
    )


def paired_shares(first: ArrayLike, second: ArrayLike) -> Paired:
    """Compare two flags on each image, with Tango's score interval (1998).

    Only the images on which they differ carry evidence, so it is far narrower than two separate
    intervals suggest. It keeps a width when they never differ.
    """
    ours, theirs = np.asarray(first, dtype=bool), np.asarray(second, dtype=bool)
    gained, lost, count = int((ours & ~theirs).sum()), int((theirs & ~ours).sum()), ours.size
    low, high = _tango_low(gained, lost, count), -_tango_low(lost, gained, count)
    change = Estimate((gained - lost) / count, low, high)
    return Paired(float(ours.mean()), float(theirs.mean()), change)


def paired_detection(id_scores: Scores, ood_scores: Scores, seed: int = 0) -> tuple[Paired, Paired]:
    """Compare OOD accepted at 5% ID rejected, and AUROC. Each array has a row for each model.

    The bootstrap redraws the same images for both models, and each one's threshold with them.
    """
    random = np.random.default_rng(seed)

    def figures(inside: Scores, outside: Scores) -> Scores:
        models = zip(inside, outside, strict=True)
        return np.array([_figures(_ascending(i), [_ascending(o)])[:2] for i, o in models])

    def redraw(scores: Scores) -> Scores:
        return np.asarray(random.choice(scores, scores.shape[1], axis=1))

    resampled = np.array([figures(redraw(id_scores), redraw(ood_scores)) for _ in range(RESAMPLES)])
    lows, highs = np.quantile(resampled[:, 0] - resampled[:, 1], _TAILS, axis=0).tolist()
    ours, theirs = figures(id_scores, ood_scores).tolist()
    # A bootstrap alone would claim certainty when the models agree on every image.
    accepted = (o < paper_threshold(i) for i, o in zip(id_scores, ood_scores, strict=True))
    fixed, area = paired_shares(*accepted).change, ours[1] - theirs[1]
    at_5 = Estimate(fixed.value, min(lows[0], fixed.low), max(highs[0], fixed.high))
    return (
        Paired(ours[0], theirs[0], at_5),
        Paired(ours[1], theirs[1], Estimate(area, min(lows[1], area), max(highs[1], area))),
    )


def _tango_low(gained: int, lost: int, count: int) -> float:
    """The lowest difference of shares that the score test does not reject."""
    if lost == count:
        return -1.0
    critical = float(special.ndtri(_TAILS[1]))

    def excess(difference: float) -> float:
        # `share_lost` is the maximum-likelihood one, given this difference.
        linear = (2 * count - gained + lost) * difference - gained - lost
        root = math.sqrt(max(0, linear**2 + 8 * count * lost * difference * (1 - difference)))
        share_lost = (root - linear) / (4 * count)
        variance = count * (2 * share_lost + difference * (1 - difference))
        return gained - lost - count * difference - critical * math.sqrt(max(0, variance))

    # Just short of the estimate, where the variance can be zero too.
    return float(optimize.brentq(excess, -1, (gained - lost) / count - 1e-10))


def _ascending(scores: ArrayLike) -> Scores:
    values = np.sort(np.asarray(scores, dtype=np.float64), axis=None)
    if values.size == 0 or not np.isfinite(values).all():
        raise ValueError("Metrics need at least one score on each side, and only finite ones.")
    return values


def _below(ascending: Scores, thresholds: float | Scores) -> Scores:
    return np.asarray(np.searchsorted(ascending, thresholds) / len(ascending))


def _paper_threshold(inside: Scores) -> float:
    rejected = math.floor(PAPER_REJECT_RATE * len(inside))
    return math.nextafter(inside[-1 - rejected], math.inf)


def _auroc(inside: Scores, outside: Scores) -> float:
    ranks = np.searchsorted(inside, outside, "left") + np.searchsorted(inside, outside, "right")
    return float(ranks.mean() / (2 * len(inside)))


def _aupr(inside: Scores, outside: Scores) -> float:
    caught, false_alarms = 1 - _below(outside, outside), 1 - _below(inside, outside)
    return float(np.mean(caught / (caught + false_alarms)))


def _figures(inside: Scores, outsides: Sequence[Scores]) -> Scores:
    threshold = _paper_threshold(inside)
    by_set = [
        (float(_below(outside, threshold)), _auroc(inside, outside), _aupr(inside, outside))
        for outside in outsides
    ]
    return np.asarray(np.mean(by_set, axis=0))


def _binomial(value: float, trials: float) -> Estimate:
    hits, misses = value * trials, (1 - value) * trials
    low = special.betaincinv(hits, misses + 1, _TAILS[0]) if hits > 0 else 0.0
    high = special.betaincinv(hits + 1, misses, _TAILS[1]) if misses > 0 else 1.0
    return Estimate(value, float(low), float(high))
