"""Multinomial logistic regression with an L2 penalty, by preconditioned L-BFGS.

A solution is the weights [K, D] and a column of biases. With many classes the time goes on passes
over the photos, and a preconditioner that knows the inputs' covariance saves most of them.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

MOST_STEPS, HISTORY, MOST_HALVINGS, SUFFICIENT_DECREASE = 60, 10, 20, 1e-4
# It stops once a Newton step would take less than this share off the loss.
# Large problems stop sooner: their passes are dear, and the last digits change no label.
TOLERANCE_PER_LOGIT, LEAST_TOLERANCE, MOST_TOLERANCE = 1e-11, 1e-7, 1e-3
# The longest step, as a share of the solution. Weights that overshoot lose all curvature, and take
# dozens of passes to come back.
TRUST_RADIUS = 0.5
LOGITS_AT_ONCE = 2_000_000  # So that they stay in the processor's cache.
PRINCIPAL_AXES, SPECTRUM_ROWS = 64, 2048


@dataclass(frozen=True)
class Spectrum:
    """The main axes [D, R] of centred inputs, the variance along each, and the mean of the rest."""

    axes: Tensor
    variances: Tensor
    rest: Tensor

    @classmethod
    def of(cls, inputs: Tensor) -> Self:
        """By subspace iteration on a sample. It decides the speed, never the solution."""
        generator, width = torch.Generator().manual_seed(0), inputs.shape[1]
        rows = inputs[torch.randperm(len(inputs), generator=generator)[:SPECTRUM_ROWS]]
        basis = torch.randn(width, min(width, PRINCIPAL_AXES), generator=generator)
        for _ in range(3):
            basis = torch.linalg.qr(rows.T @ (rows @ basis))[0]
        along = rows @ basis
        variances, rotation = torch.linalg.eigh(along.T @ along / len(rows))
        left = rows.square().sum() / len(rows) - variances.sum()
        others = max(1, min(rows.shape) - len(variances))
        return cls(basis @ rotation, variances.clamp_min(0), left.clamp_min(0) / others)


@dataclass(frozen=True)
class _Point:
    solution: Tensor
    loss: float
    gradient: Tensor
    curvature: Tensor
    """[K, 1]: the loss's second derivative in each bias."""
    centres: Tensor
    """[K, D]: for each class, about the mean of the rows that this curvature comes from."""


def zeros(inputs: Tensor, class_count: int) -> Tensor:
    return inputs.new_zeros(class_count, inputs.shape[1] + 1)


def logits_of(inputs: Tensor, solution: Tensor) -> Tensor:
    return functional.linear(inputs, solution[:, :-1].contiguous(), solution[:, -1])


def regress(
    inputs: Tensor,
    labels: Tensor,
    penalty: float,
    start: Tensor,
    spectrum: Spectrum,
    class_weights: Tensor | None = None,
) -> Tensor:
    """Minimise the mean cross-entropy plus `penalty` |weights|^2 / 2N."""
    shares = torch.ones(len(labels)) if class_weights is None else class_weights[labels]
    decay = penalty / max(1, len(labels))
    evaluate = partial(_evaluate, inputs, labels, shares / shares.sum(), decay)
    point, history = evaluate(start), deque[tuple[Tensor, Tensor, float]](maxlen=HISTORY)
    tolerance = TOLERANCE_PER_LOGIT * len(labels) * len(start)
    tolerance = min(max(tolerance, LEAST_TOLERANCE), MOST_TOLERANCE)
    for _ in range(MOST_STEPS):
        precondition = partial(_precondition, spectrum, point, decay)
        direction = -_two_loops(point.gradient, history, precondition)
        slope = _dot(point.gradient, direction)
        if -slope / 2 <= tolerance * point.loss:
            break
        reach = TRUST_RADIUS * float(point.solution.norm() / direction.norm())
        for length in (min(reach or 1, 1) / 2**halvings for halvings in range(MOST_HALVINGS)):
            tried = evaluate(point.solution.add(direction, alpha=length))
            if tried.loss <= point.loss + SUFFICIENT_DECREASE * length * slope:
                break
        else:
            break
        step, change = length * direction, tried.gradient - point.gradient
        if (product := _dot(step, change)) > 0:
            history.append((step, change, product))
        point = tried
    return point.solution


def _evaluate(
    inputs: Tensor, labels: Tensor, shares: Tensor, decay: float, solution: Tensor
) -> _Point:
    weight, bias = solution[:, :-1].contiguous(), solution[:, -1].contiguous()
    loss = decay * _dot(weight, weight) / 2
    by_weight, own_sums = torch.zeros(2, *weight.shape)
    by_bias, curvature, own_totals = torch.zeros(3, len(bias))
    size = max(1, LOGITS_AT_ONCE // len(solution))
    for rows, own, share in zip(*(x.split(size) for x in (inputs, labels, shares)), strict=True):
        cells, weighted = (torch.arange(len(own)), own), rows * share[:, None]
        logs = functional.linear(rows, weight, bias).log_softmax(1)
        loss -= _dot(share.double(), logs[cells].double())
        errors = logs.exp_()
        curvature += share @ errors.addcmul(errors, errors, value=-1)
        # Added to the errors, this gives p (1 - p) for a row's own class, and p for the others.
        rest = 1 - errors[cells].square()
        own_sums.index_add_(0, own, weighted * rest[:, None])
        own_totals.index_add_(0, own, share * rest)
        errors[cells] -= 1
        by_bias += share @ errors
        by_weight.addmm_(errors.T, weighted)
    centres = (by_weight + own_sums) / (by_bias + own_totals + decay)[:, None]
    gradient = torch.cat([by_weight.add_(weight, alpha=decay), by_bias[:, None]], 1)
    return _Point(solution, loss, gradient, curvature[:, None], centres)


def _precondition(spectrum: Spectrum, point: _Point, decay: float, gradient: Tensor) -> Tensor:
    """Divide by the Hessian that each class would have if the rows that give it curvature were
    spread about their own centre as all rows are about zero.
    """
    curvature, by_bias = point.curvature, gradient[:, -1:]
    by_weight = gradient[:, :-1].addcmul(point.centres, by_bias, value=-1)
    rest = 1 / (curvature * spectrum.rest + decay)
    along = (by_weight @ spectrum.axes) * (1 / (curvature * spectrum.variances + decay) - rest)
    weights = (by_weight * rest).addmm_(along, spectrum.axes.T)
    biases = by_bias / (curvature + decay) - (point.centres * weights).sum(1, keepdim=True)
    return torch.cat([weights, biases], 1)


def _two_loops(
    gradient: Tensor,
    history: Sequence[tuple[Tensor, Tensor, float]],
    precondition: Callable[[Tensor], Tensor],
) -> Tensor:
    """The inverse Hessian times `gradient` (Nocedal and Wright, algorithm 7.4)."""
    vector, factors = gradient.clone(), []
    for step, change, product in reversed(history):
        factors.append(_dot(step, vector) / product)
        vector.sub_(change, alpha=factors[-1])
    vector = precondition(vector)
    if history:
        _, change, product = history[-1]
        vector *= product / _dot(change, precondition(change))
    for (step, change, product), factor in zip(history, reversed(factors), strict=True):
        vector.add_(step, alpha=factor - _dot(change, vector) / product)
    return vector


def _dot(first: Tensor, second: Tensor) -> float:
    return float(first.flatten() @ second.flatten())
