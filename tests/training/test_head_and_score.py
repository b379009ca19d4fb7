import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.covariance import ledoit_wolf
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

from oodguard_training import head
from oodguard_training.detectors.mahalanobis import Mahalanobis


def clusters(count, width, classes=3, noise=1.0, seed=0):
    means = np.random.default_rng(99).normal(size=(8, width)) + 2
    labels = np.arange(count) % classes
    scales = np.linspace(0.2, 2, width) * noise
    features = means[labels] + np.random.default_rng(seed).normal(size=(count, width)) * scales
    return torch.tensor(features, dtype=torch.float32), torch.tensor(labels)


@pytest.mark.parametrize(("count", "width"), [(300, 16), (30, 200)])
def test_mahalanobis_matches_scikit_learn_and_scipy(count, width):
    features, labels = clusters(count, width)
    queries, query_labels = clusters(200, width, classes=5, seed=1)
    points = normalize(features.double().numpy())
    means = np.array([points[labels == label].mean(0) for label in range(3)])
    covariance, _ = ledoit_wolf(points - means[labels], assume_centered=True)
    distances = cdist(
        normalize(queries.numpy()), means, "mahalanobis", VI=np.linalg.inv(covariance)
    )

    scores = Mahalanobis(width, 3).fit(features, labels)(queries).numpy()
    assert scores == pytest.approx(distances.min(1) ** 2, rel=1e-3)
    assert roc_auc_score(query_labels >= 3, scores) > 0.9


def test_regression_matches_scikit_learn():
    features, labels = clusters(200, 8, noise=2)
    inputs = features - features.mean(0)
    solution = head._regress(inputs, labels, 0.5, head._zeros(inputs, 3))
    reference = LogisticRegression(C=2, tol=1e-8, max_iter=1000).fit(inputs, labels)
    probabilities = head._logits(inputs, solution).softmax(1).numpy()
    assert probabilities == pytest.approx(reference.predict_proba(inputs), abs=5e-3)


def test_confidence_matches_accuracy_on_fresh_data_even_when_overfitting_is_easy():
    classifier = head.LinearHead(300, 5).fit(*clusters(400, 300, classes=5, noise=5))
    features, labels = clusters(4000, 300, classes=5, noise=5, seed=1)
    confidence, predicted = classifier(features).softmax(1).max(1)
    accuracy = float((predicted == labels).float().mean())
    assert 0.5 < accuracy < 0.95
    assert float(confidence.mean()) == pytest.approx(accuracy, abs=0.05)


def test_one_class_and_a_class_with_one_photo_both_fit():
    features, labels = clusters(30, 20, classes=1)
    assert head.LinearHead(20, 1).fit(features, labels)(features).isfinite().all()
    labels[0] = 1
    assert head.LinearHead(20, 2).fit(features, labels)(features).isfinite().all()
    assert Mahalanobis(20, 2).fit(features, labels)(features).isfinite().all()
