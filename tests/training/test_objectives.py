"""Each loss and score against its formula, worked out with NumPy and SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy.special import logit, softmax
from scipy.stats import entropy, multivariate_normal
from torch import nn

from oodguard_training.objectives import OBJECTIVES
from oodguard_training.objectives.base import Batch
from oodguard_training.objectives.sentinel import Sentinel
from oodguard_training.train.recipe import paper_recipe

CLASSES = 3
LABELS = np.array([0, 2, 1, 1])


class Case:
    """An objective on a linear network, whose outputs NumPy can work out too."""

    def __init__(self, method):
        rng = np.random.default_rng(0)
        self.objective = OBJECTIVES[method](CLASSES)
        self.recipe = paper_recipe(method, classes=CLASSES, photos=100)
        self.inliers, self.outliers = rng.random((4, 3, 2, 2)), rng.random((6, 3, 2, 2))
        self.weights = rng.normal(size=(self.objective.outputs, 12))
        self.network = nn.Sequential(nn.Flatten(), nn.Linear(12, len(self.weights), bias=False))
        self.network[1].weight.data = torch.tensor(self.weights)
        outliers = self.outliers if self.recipe.outliers else self.outliers[:0]
        self.batch = Batch(*map(torch.tensor, (self.inliers, LABELS, outliers)))

    def probabilities(self, images, outputs=slice(None)):
        return softmax((images.reshape(len(images), -1) @ self.weights.T)[:, outputs], axis=1)

    def cross_entropy(self, outputs=slice(None)):
        return -np.log(self.probabilities(self.inliers, outputs)[range(4), LABELS]).mean()

    def loss(self, batch=None):
        weight = self.recipe.outlier_weight
        return self.objective.loss(self.network, batch or self.batch, weight).item()

    def score(self):
        logits, score = self.objective.logits_and_score(self.network, self.batch.inliers)
        assert logits.shape == (4, CLASSES)
        return score.detach().numpy()


@pytest.mark.parametrize(
    ("method", "outlier_term"),
    [
        ("standard", lambda p: 0),
        ("oe", lambda p: 0.5 * -np.log(p).mean()),
        ("acet", lambda p: -np.log(p).mean()),
        ("ceda", lambda p: np.log(p.max(axis=1)).mean()),
        ("ntom", lambda p: -np.log(p[:, CLASSES]).mean()),
        ("atom", lambda p: -np.log(p[:, CLASSES]).mean()),
    ],
)
def test_loss_is_cross_entropy_plus_the_outlier_term(method, outlier_term):
    case = Case(method)
    expected = case.cross_entropy() + outlier_term(case.probabilities(case.outliers))
    assert case.loss() == pytest.approx(expected)


@pytest.mark.parametrize("method", ["standard", "oe", "acet", "ceda", "ccu"])
def test_score_is_the_log_odds_against_the_top_class(method):
    case = Case(method)
    assert case.score() == pytest.approx(-logit(case.probabilities(case.inliers).max(axis=1)))


@pytest.mark.parametrize("method", ["atom", "ntom", "sofl"])
def test_score_is_the_log_odds_of_rejection(method):
    case = Case(method)
    rejection = case.probabilities(case.inliers)[:, CLASSES:].sum(axis=1)
    assert case.score() == pytest.approx(logit(rejection))


def test_atoms_attack_takes_the_papers_sign_steps():
    case = Case("atom")
    images = case.batch.outliers.requires_grad_()
    (ours,) = torch.autograd.grad(case.objective.attack_loss(case.network(images)).sum(), images)
    (paper,) = torch.autograd.grad(case.network(images).log_softmax(1)[:, CLASSES].sum(), images)
    assert torch.equal(ours.sign(), paper.sign())


def test_sofl_keeps_a_predicted_reject_class_and_otherwise_draws_one():
    outputs = np.array([[0, 0, 0, 1, 2, 6, 3, 4]] + [[9, 0, 0, 1, 2, 3, 4, 5]] * 200, float)
    torch.manual_seed(0)
    losses = OBJECTIVES["sofl"](CLASSES).outlier_loss(torch.tensor(outputs)).numpy()
    expected = -np.log(softmax(outputs, axis=1))
    assert losses[0] == pytest.approx(expected[0, 5])
    assert np.unique(losses[1:]) == pytest.approx(np.sort(expected[1, CLASSES:]))


def test_rowl_adds_the_loss_of_an_attacked_copy_of_every_image():
    case = Case("rowl")
    torch.manual_seed(0)
    batch = case.objective.perturb(case.network, case.batch, case.recipe.attack, None)
    clean, attacked = batch.inliers.numpy().reshape(2, 10, 3, 2, 2)
    labels = [*LABELS, *[CLASSES] * 6]
    losses = [-np.log(case.probabilities(x)[range(10), labels]).mean() for x in (clean, attacked)]
    assert np.array_equal(clean, np.concatenate([case.inliers, case.outliers]))
    assert np.abs(attacked - clean).max() == pytest.approx(8 / 255)
    assert losses[1] > losses[0]
    assert case.loss(batch) == pytest.approx(sum(losses))
    rejected = case.probabilities(case.inliers).argmax(axis=1) == CLASSES
    assert np.array_equal(case.score() > 0, rejected)


def test_rotation_loss_and_score():
    case = Case("rotation")
    turned = [np.rot90(case.inliers, turn, axes=(2, 3)) for turn in range(4)]
    guesses = [case.probabilities(x, slice(CLASSES, None))[:, r] for r, x in enumerate(turned)]
    rotation_loss = -np.log(guesses).mean(axis=0)
    classes = case.probabilities(case.inliers, slice(CLASSES))
    divergence = entropy(np.full_like(classes, 1 / CLASSES), classes, axis=1)
    assert case.loss() == pytest.approx(case.cross_entropy(slice(CLASSES)) + rotation_loss.mean())
    assert case.score() == pytest.approx(rotation_loss - divergence)


def test_ccu_loss_is_the_joint_likelihood():
    case = Case("ccu")
    generator = torch.Generator().manual_seed(0)
    samples = torch.randint(0, 256, (2, 40, 3, 2, 2), dtype=torch.uint8, generator=generator)
    case.objective.prepare(*samples, generator)
    objective = case.objective.double().requires_grad_(False)
    whitening = objective.whitening.numpy()
    whitened = samples[0].flatten(1).numpy() / 255 @ whitening
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(12), atol=1e-3)

    def density(mixture, images):
        parts = zip(mixture.means.numpy(), mixture.log_variances.exp().numpy(), strict=True)
        points = images.reshape(len(images), -1) @ whitening
        return np.mean([multivariate_normal(*part).pdf(points) for part in parts], axis=0)[:, None]

    def log_likelihoods(images):
        inside, outside = density(objective.inside, images), density(objective.outside, images)
        posterior = (case.probabilities(images) * inside + outside / CLASSES) / (inside + outside)
        return np.log(posterior) + np.log((inside + outside) / 2)

    on_inliers = log_likelihoods(case.inliers)[range(4), LABELS].mean()
    assert case.loss() == pytest.approx(-(on_inliers + log_likelihoods(case.outliers).mean()) / 2)


def test_the_sentinels_loss_is_atoms_with_less_of_the_labels():
    outputs = torch.tensor([[2.0, 0.0, -1.0], [0.5, 0.0, 1.0]])
    batch = Batch(outputs[:1], torch.tensor([1]), outputs[1:])
    inside, outside = outputs.exp().tolist()
    labelling = -math.log(inside[1] / sum(inside[:2]))
    accepting = -math.log(sum(inside[:2]) / sum(inside))
    rejecting = -math.log(outside[2] / sum(outside))
    loss = Sentinel(2).loss(nn.Identity(), batch, outlier_weight=0.5)
    assert float(loss) == pytest.approx(0.3 * labelling + accepting + 0.5 * rejecting)
