"""The head's and `auto`'s own solvers against scikit-learn, and the quick export against torch."""

import re

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from torch.nn import functional

from oodguard_training.detectors import DETECTORS
from oodguard_training.detectors.auto import kernel
from oodguard_training.detectors.base import detector_class
from oodguard_training.export.editing import cpu_session
from oodguard_training.export.guard import OUTPUTS
from oodguard_training.export.tracing import trace_plain
from oodguard_training.fitting.learning import fit_head
from oodguard_training.guards import logistic
from oodguard_training.guards.scoring_head import ScoringHead


def directions(count, width, classes, noise, seed=0):
    """Unit vectors whose variance falls off by axis, as a backbone's does."""
    torch.manual_seed(seed)
    labels = torch.arange(count) % classes
    rows = torch.randn(classes, width)[labels] + noise * torch.randn(count, width)
    rows = rows / torch.arange(1, width + 1).sqrt()
    return functional.normalize(rows - rows.mean(0)), labels


@pytest.mark.parametrize("penalty", [1, 0.01])
@pytest.mark.parametrize(
    ("count", "width", "classes", "noise", "is_weighted"),
    [
        (200, 8, 3, 2, False),
        (60, 200, 4, 2, True),
        (900, 96, 30, 3, False),
        (300, 16, 5, 0.1, True),
    ],
)
def test_regression_matches_scikit_learn(
    count, width, classes, noise, is_weighted, penalty, monkeypatch
):
    monkeypatch.setattr(logistic, "LOGITS_AT_ONCE", 70 * classes)
    rows, labels = directions(2 * count, width, classes, noise)
    inputs, labels = rows[:count], labels[:count]
    weights = torch.arange(1.0, classes + 1) if is_weighted else torch.ones(classes)
    start, spectrum = logistic.zeros(inputs, classes), logistic.Spectrum.of(inputs)
    solution = logistic.regress(inputs, labels, penalty, start, spectrum, weights)

    reference = LogisticRegression(alpha=penalty, tol=1e-10, max_iter=10_000)
    reference.fit(inputs.double(), labels, weights[labels] / weights[labels].mean())
    probabilities = logistic.logits_of(rows, solution).softmax(1).numpy()
    assert np.abs(probabilities - reference.predict_proba(rows.double())).max() < 5e-3


@pytest.mark.parametrize("group_size", [1, 4])
def test_ridge_leaves_groups_out_as_a_refit_does(group_size):
    inputs, labels = directions(40, 12, 2, 1)
    targets, groups = labels[:, None].float(), torch.randperm(40) // group_size
    weights, left_out = kernel.ridge(inputs, targets, 0.5, groups)
    reference, data = Ridge(0.5, fit_intercept=False), (inputs.numpy(), labels.numpy())
    refitted = cross_val_predict(reference, *data, groups=groups.numpy(), cv=LeaveOneGroupOut())
    assert left_out[:, 0].numpy() == pytest.approx(refitted, abs=1e-4)
    assert weights[:, 0].numpy() == pytest.approx(reference.fit(*data).coef_, abs=1e-4)


def test_single_precision_is_enough_for_a_thousand_photos_that_are_nearly_alike():
    points, labels = directions(1100, 32, 3, 0.05)
    process = kernel.GaussianProcess()
    left_out = process.fit(points[:1024], labels[:1024], torch.arange(1024))[0]
    rbf = RBF(float(process.decay) ** -0.5)
    reference = GaussianProcessRegressor(rbf, alpha=kernel.NOISE, optimizer=None)

    def variance(rows, queries):
        reference.fit(points[rows].double(), labels[rows])
        return reference.predict(queries.double(), True)[1] ** 2

    wanted = variance(slice(1024), points[1024:])
    assert np.abs(process(points[1024:])[0].numpy() - wanted).max() < 0.02 * wanted.std()
    assert abs(left_out[0].item() - variance(slice(1, 1024), points[:1])[0]) < 0.02 * wanted.std()


def test_the_projected_process_follows_its_textbook_formula(monkeypatch):
    """Rasmussen and Williams, equations 8.26 and 8.27."""
    monkeypatch.setattr(kernel, "MOST_ANCHORS", 30)
    points, labels = directions(340, 16, 3, 1)
    process = kernel.GaussianProcess().fit_projected(points[:300], labels[:300])
    anchors = process.anchors.T
    among, known, asked = (
        np.exp(-float(process.decay) / 2 * cdist(anchors, each, "sqeuclidean"))
        for each in (anchors, points[:300], points[300:])
    )
    mapped = np.linalg.solve(kernel.NOISE * among + known @ known.T, asked)
    variance = 1 - (asked * (np.linalg.solve(among, asked) - kernel.NOISE * mapped)).sum(0)
    means = mapped.T @ known @ np.eye(3)[labels[:300]]
    assert len(anchors) == 30
    for ours, theirs in zip(process(points[300:]), (variance, means), strict=True):
        assert ours.numpy() == pytest.approx(theirs, abs=2e-3)


def needs_only_features(name):
    needs = detector_class(name).needs
    return not (needs.gradients or needs.tuning)


@pytest.mark.parametrize("name", list(filter(needs_only_features, DETECTORS)))
@torch.no_grad()
def test_a_traced_head_is_right_far_from_the_rows_that_it_was_traced_on(name):
    rows, labels = directions(120, 24, 3, 1)
    head = fit_head(ScoringHead(name, [8, 16]), rows, labels)
    graph = trace_plain(head, {"features": rows[:2].clone()}, OUTPUTS)
    assert not re.search(rb"\.py|site-packages", graph.SerializeToString())
    session = cpu_session(graph)
    for queries in (-rows[:1], 100 * torch.randn(33, 24), torch.zeros(3, 24)):
        served = session.run(OUTPUTS, {"features": queries.numpy()})
        for got, wanted in zip(served, head(queries), strict=True):
            assert got == pytest.approx(wanted.numpy(), rel=1e-3, abs=1e-3)


def test_a_fit_from_a_small_samples_solution_takes_few_passes(monkeypatch):
    inputs, labels = directions(3000, 128, 50, 1)
    spectrum, passes, evaluate = logistic.Spectrum.of(inputs), [], logistic._evaluate
    start = logistic.regress(inputs[:300], labels[:300], 0.01, logistic.zeros(inputs, 50), spectrum)
    monkeypatch.setattr(logistic, "_evaluate", lambda *given: passes.append(1) or evaluate(*given))
    logistic.regress(inputs, labels, 0.01, start, spectrum)
    assert 1 < len(passes) < 30
