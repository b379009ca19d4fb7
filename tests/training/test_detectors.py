"""Each score against an independent reference, on synthetic features."""

import re

import numpy as np
import pytest
import torch
from pytorch_ood import detector as peer
from scipy.spatial.distance import cdist
from sklearn.covariance import ledoit_wolf
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

from oodguard.calibration import Calibration
from oodguard.errors import UsageError
from oodguard_training.detectors import sampling
from oodguard_training.detectors.auto import kernel, selection
from oodguard_training.detectors.base import Features, FitInputs
from oodguard_training.detectors.lid import LayerDimensionality
from oodguard_training.fitting.learning import fit_head
from oodguard_training.fitting.new_classes import find_junk, fit_new_classes
from oodguard_training.guards.offsets import ClassOffsets
from oodguard_training.guards.scoring_head import ScoringHead


def clusters(count, width, classes=3, noise=1.0, seed=0, first=0):
    means = np.random.default_rng(99).normal(size=(12, width)) + 2
    labels = np.arange(count) % classes
    scales = np.linspace(0.2, 2, width) * noise
    noises = np.random.default_rng(seed).normal(size=(count, width)) * scales
    return torch.tensor(means[first + labels] + noises, dtype=torch.float32), torch.tensor(labels)


def fitted(name, features, labels, pool=None):
    inputs = FitInputs(outliers=None if pool is None else Features([pool], pool, pool))
    return fit_head(ScoringHead(name, [features.shape[1]]), features, labels, inputs)


def distances(points, labels, queries, between=False):
    means = np.array([points[labels == label].mean(0) for label in range(labels.max() + 1)])
    covariance, _ = ledoit_wolf(points - means[labels], assume_centered=True)
    if between:
        covariance, means = covariance + np.cov(means[labels].T, bias=True), points.mean(0)[None]
    return cdist(queries, means, "mahalanobis", VI=np.linalg.inv(covariance)).min(1) ** 2


@pytest.mark.parametrize(("count", "width"), [(300, 16), (30, 200)])
def test_shrunk_mahalanobis_scores_match_scikit_learn_and_scipy(count, width):
    features, labels = clusters(count, width)
    queries, query_labels = clusters(200, width, classes=5, seed=1)
    arguments = (normalize(features.double()), labels.numpy(), normalize(queries))
    for name, expected in [
        ("mahalanobis", distances(*arguments)),
        ("relative-mahalanobis", distances(*arguments) - distances(*arguments, between=True)),
    ]:
        scores = fitted(name, features, labels)(queries)[1].numpy()
        assert scores == pytest.approx(expected, rel=1e-3, abs=0.01)
        assert roc_auc_score(query_labels >= 3, scores) > 0.9


@pytest.mark.parametrize("name", ["msp", "energy", "knn", "vim", "mahalanobis-plain"])
def test_scores_match_pytorch_ood(name):
    torch.manual_seed(0)
    (features, labels), queries = clusters(300, 16), clusters(100, 16, classes=5, seed=1)[0]
    weight, bias = torch.rand(3, 16), torch.randn(3)

    def rows(points):
        return torch.cat([points, points @ weight.T + bias], dim=1)

    inputs = FitInputs(last_linear=(weight, bias))
    scoring_head = fit_head(ScoringHead(name, [16]), rows(features), labels, inputs)
    logits, scores, _ = scoring_head(rows(queries))
    if name in ("msp", "energy"):
        expected = {"msp": peer.MaxSoftmax, "energy": peer.EnergyBased}[name](None).predict_logits(
            logits
        )
    else:
        theirs = {
            "knn": peer.KNN(None, k=1),
            "vim": peer.ViM(None, 8, weight, bias),
            "mahalanobis-plain": peer.Mahalanobis(None),
        }[name]
        expected = theirs.fit_features(features, labels).predict_features(queries)
    # Theirs is half the distance, under the scatter rather than the covariance.
    scale = 2 * len(features) if name == "mahalanobis-plain" else 1
    assert scores.numpy() == pytest.approx(scale * expected.detach().numpy(), rel=2e-3, abs=2e-3)


def test_plain_mahalanobis_refuses_a_singular_covariance():
    with pytest.raises(UsageError, match="at least 203 photos"):
        fitted("mahalanobis-plain", *clusters(30, 200))


@pytest.mark.parametrize("dimensions", [2, 6])
def test_lid_recovers_the_dimension_of_a_flat_manifold(dimensions):
    torch.manual_seed(0)
    points = torch.randn(4200, dimensions) @ torch.linalg.qr(torch.randn(30, dimensions))[0].T
    estimates = LayerDimensionality().fit(points[:4000])(points[4000:] / 2)
    assert float(estimates.median()) == pytest.approx(dimensions, rel=0.2)


@pytest.mark.parametrize("group_size", [1, 5])
def test_the_gaussian_process_matches_scikit_learn_left_out_scores_included(group_size):
    features, labels = clusters(60, 10)
    points = torch.nn.functional.normalize(features - features.mean(0))
    process = kernel.GaussianProcess()
    groups = torch.arange(50) // group_size
    left_out_variance, left_out_means = process.fit(points[:50], labels[:50], groups)

    def reference(rows, queries):
        regressor = GaussianProcessRegressor(
            RBF(float(process.decay) ** -0.5), alpha=kernel.NOISE, optimizer=None
        )
        mean, deviation = regressor.fit(points[rows], np.eye(3)[labels[rows]]).predict(
            queries, True
        )
        return deviation[:, 0] ** 2, mean

    for ours, theirs in [
        *zip(process(points[50:]), reference(slice(50), points[50:]), strict=True),
        *zip(
            (left_out_variance[:1], left_out_means[:1]),
            reference(slice(group_size, 50), points[:1]),
            strict=True,
        ),
    ]:
        assert ours.numpy() == pytest.approx(theirs, abs=5e-3)


def test_auto_keeps_bounded_banks_and_finds_the_class_that_passes_for_another(monkeypatch):
    monkeypatch.setattr(kernel, "MOST_ANCHORS", 40)
    monkeypatch.setattr(selection, "PHOTOS_COMPARED", 200)
    monkeypatch.setattr(sampling, "SMALLEST_BANK", 300)
    features, labels = clusters(700, 32, classes=7)
    labels[labels == 6] = 5  # classes 4 and 5 then share most of their ground
    features[labels == 4] = clusters(100, 32, classes=1, first=5, seed=3)[0]
    scoring_head = fitted("auto", features, labels)
    assert labels[sampling.balanced_sample(labels)].bincount().tolist() == [50] * 6
    assert scoring_head.detector.members.process.anchors.shape == (32, 40)
    worst = scoring_head.detector.selection.left_out_classes[0]
    assert (worst.label, worst.taken_for) == (4, 5)
    inside, outside = clusters(200, 32, classes=4, seed=1)[0], clusters(200, 32, first=8, seed=2)[0]
    scores = scoring_head(torch.cat([inside, outside]))[1]
    assert roc_auc_score([0] * 200 + [1] * 200, scores) > 0.95


@pytest.mark.parametrize(("noise", "low", "high"), [(0.3, 4, 4), (4, 1, 1.9)])
def test_the_distance_counts_sooner_where_unrelated_photos_are_near(noise, low, high):
    torch.manual_seed(0)
    labels = torch.arange(300) % 6
    spread = noise * torch.rand(300, 1) if noise > 1 else noise
    features = torch.randn(6, 128)[labels] + spread * torch.randn(300, 128)
    detector = fitted("auto", features, labels).detector
    onset = float(re.search(r"past ([\d.]+) deviations", detector.selection.chosen)[1])
    assert low <= onset <= high

    points, queries = normalize(features), torch.randn(20, 128)
    sums = np.array([points[labels == label].sum(0) for label in range(6)])
    own = -(points * normalize(sums[labels] - points)).sum(1)
    distance = -(normalize(queries) @ normalize(sums).T).max(1)
    wanted = ((distance - own.mean()) / own.std() - onset).clip(0)
    assert detector.members([queries])[:, -1] == pytest.approx(wanted, rel=0.02, abs=0.02)


def test_outliers_help_auto_with_their_own_kind():
    features, labels = clusters(200, 32, classes=2, noise=2.5)
    pool, outside = (clusters(400, 32, classes=2, first=4, noise=2.5, seed=s)[0] for s in (1, 2))
    queries = torch.cat([clusters(400, 32, classes=2, noise=2.5, seed=3)[0], outside])
    without, with_outliers = (
        roc_auc_score([0] * 400 + [1] * 400, fitted("auto", features, labels, given)(queries)[1])
        for given in (None, pool)
    )
    assert with_outliers > without + 0.01


def test_class_offsets_even_out_rejection():
    torch.manual_seed(0)
    classes = torch.arange(6000) % 3
    scores, logits = torch.randn(6000) * (1 + classes) + 3 * classes, torch.eye(4)[classes] * 5
    levels = ClassOffsets()
    levels.fit(scores[:900], logits[:900], 0.05)
    shifted = levels(scores, logits)
    rejected = (shifted >= Calibration.at_rate(shifted[900:1800], 0.05).threshold).float()
    assert all(0.02 < rejected[classes == label].mean() < 0.09 for label in range(3))


def centred(count, **options):
    """Unit vectors whose classes lie in different directions, as a backbone's do."""
    features, labels = clusters(count, 64, noise=0.5, **options)
    return torch.nn.functional.normalize(features - 2), labels


def test_added_classes_keep_the_rate_and_every_old_answer_and_let_no_stranger_in():
    rates = []
    for seed in range(0, 100, 5):
        bank, labels = centred(90, seed=seed)
        old = fitted("knn", bank, labels)
        calibration = Calibration.at_rate(old(centred(99, seed=seed + 1)[0])[1], 0.05)
        points, labels = centred(30, classes=1, first=3, seed=seed + 2)
        arrays = (points.numpy(), labels.numpy(), np.arange(30))
        module = fit_new_classes(bank, *arrays, old(points)[1], calibration).module

        before = old(centred(300, seed=seed + 3)[0])
        logits, scores, _ = module(*before)
        assert torch.equal(logits[:, :3], before[0])
        assert torch.equal(scores, before[1])
        assert logits.softmax(1)[:, 3].mean() < 0.01
        strangers = module(*old(centred(300, first=6, seed=seed + 4)[0]))[1]
        assert (strangers >= calibration.threshold).all()
        logits, scores, _ = module(*old(centred(300, classes=1, first=3, seed=seed + 4)[0]))
        assert (logits.argmax(1) == 3).all()
        rates.append(float((scores >= calibration.threshold).float().mean()))
    assert np.mean(rates) == pytest.approx(1 / 31, abs=0.02)


def test_photos_of_an_old_class_among_the_new_ones_are_junk():
    points = torch.cat([centred(26, classes=1, first=3)[0], centred(3, classes=1)[0]]).numpy()
    junk = find_junk(points, np.zeros(29, np.intp), np.arange(29))
    assert np.flatnonzero(junk).tolist() == [26, 27, 28]


def test_the_generative_classifier_is_linear_discriminant_analysis():
    (features, labels), queries = clusters(9000, 8, noise=2), clusters(500, 8, noise=2, seed=1)[0]
    reference = LinearDiscriminantAnalysis().fit(normalize(features), labels)
    predicted = fitted("generative", features, labels)(queries)[0].argmax(1).numpy()
    assert (predicted == reference.predict(normalize(queries))).mean() > 0.98


@pytest.mark.parametrize(("name", "count"), [("msp", 400), ("generative", 400), ("msp", 9300)])
def test_confidence_matches_accuracy_on_fresh_data_even_when_overfitting_is_easy(name, count):
    noise = 5 if count < 1000 else 9
    scoring_head = fitted(name, *clusters(count, 300, classes=5, noise=noise))
    features, labels = clusters(4000, 300, classes=5, noise=noise, seed=1)
    confidence, predicted = scoring_head(features)[0].softmax(1).max(1)
    accuracy = float((predicted == labels).float().mean())
    assert 0.5 < accuracy < 0.95
    assert float(confidence.mean()) == pytest.approx(accuracy, abs=0.07)


@pytest.mark.parametrize("name", ["auto", "mahalanobis", "generative"])
@pytest.mark.parametrize("odd_ones", [0, 1, 2])
def test_one_class_and_classes_with_one_photo_fit(name, odd_ones):
    features, labels = clusters(30, 20, classes=1)
    labels[:odd_ones] = 1 + torch.arange(odd_ones)
    assert all(output.isfinite().all() for output in fitted(name, features, labels)(features))
