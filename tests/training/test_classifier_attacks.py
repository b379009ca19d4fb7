"""Lee et al.'s attacks, against closed forms and one-image versions written from the papers."""

import numpy as np
import pytest
import torch
from torch import nn

from oodguard_training.attacks import classifier as attacks

CLASSES = 10
ATTACKS = attacks.attacks_by_name(cw_steps=20)


@pytest.fixture(params=range(3))
def case(request):
    """A small curved classifier, and images far enough from 0 and 1 that nothing is clipped."""
    torch.manual_seed(request.param)
    layers = nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.Tanh(), nn.Linear(32, CLASSES))
    layers.double().requires_grad_(False)

    def classify(points):
        return 5 * layers(8 * (points - 0.5))

    images = 0.4 + 0.2 * torch.rand(8, 3, 8, 8, dtype=torch.float64)
    return classify, images, classify(images).argmax(1)


def plain_deepfool(classify, image, label, multiplier, gradient_scale=1.0):
    """Algorithm 2 of Moosavi-Dezfooli et al., from the whole Jacobian."""
    for _ in range(5):
        logits = classify(image[None])[0].numpy()
        if logits.argmax() != label:
            break
        jacobian = torch.func.jacrev(lambda x: classify(x[None])[0])(image).flatten(1).numpy()
        normals = gradient_scale * np.delete(jacobian - jacobian[label], label, axis=0)
        gaps, lengths = np.delete(logits[label] - logits, label), np.linalg.norm(normals, axis=1)
        gaps += 1e-4  # The authors' code also adds this, so as not to stall on the boundary.
        k = (gaps / lengths).argmin()
        step = multiplier * gaps[k] / lengths[k] ** 2 * normals[k]
        image = image + torch.from_numpy(step).view_as(image)
    return image


def plain_cw_path(classify, image, label, rate, pull, steps):
    """Autograd through the whole loss, and Adam written out."""
    rival, point = classify(image[None])[0].topk(2).indices[1], image
    mean = square = 0
    for step in range(1, steps + 1):
        logits = classify(point.requires_grad_()[None])[0]
        loss = (
            pull * (point - image.detach()).square().sum() + (logits[label] - logits[rival]).relu()
        )
        (gradient,) = torch.autograd.grad(loss, point)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        spread = (square / (1 - 0.999**step)).sqrt() + 1e-8
        point = point.detach() - rate * mean / (1 - 0.9**step) / spread
        yield point.clone()


@pytest.mark.parametrize(
    ("attack", "multiplier", "gradient_scale"),
    # Lee et al. take the gradient of a mean over ten copies of the image, one for each class.
    [(attacks.deepfool, 1.1, 1), (attacks.overshot_deepfool, 0.6, 1 / CLASSES)],
)
def test_deepfool_matches_the_papers_algorithm(case, attack, multiplier, gradient_scale):
    classify, images, labels = case
    for found, image, label in zip(attack(*case), images, labels.tolist(), strict=True):
        expected = plain_deepfool(classify, image, label, multiplier, gradient_scale)
        assert classify(found[None]).argmax() != label
        assert torch.allclose(found, expected)


def test_cw_is_the_nearest_point_of_adams_path_that_fools(case):
    classify, images, labels = case
    found = attacks.carlini_wagner(*case, steps=30)
    for ours, image, label in zip(found, images, labels, strict=True):
        path = torch.stack(list(plain_cw_path(classify, image, label, 0.002, pull=1, steps=29)))
        fooling = path[classify(path).argmax(1) != label]
        assert torch.allclose(ours, fooling[(fooling - image).flatten(1).norm(dim=1).argmin()])


def test_overshot_cw_is_the_first_point_that_fools_from_the_eighth_on(case):
    classify, images, labels = case
    found = attacks.overshot_carlini_wagner(*case)
    for ours, image, label in zip(found, images, labels, strict=True):
        path = torch.stack(list(plain_cw_path(classify, image, label, 0.0025, pull=0, steps=30)))
        assert torch.allclose(ours, path[7:][classify(path[7:]).argmax(1) != label][0])


@pytest.mark.parametrize("name", ATTACKS)
def test_an_attack_stays_in_range_leaves_its_input_and_ignores_its_batch(case, name):
    classify, images, _ = case
    images[:, 0, :2] = torch.tensor([0.0, 1.0])[:, None]
    labels, before = classify(images).argmax(1), images.clone()
    labels[0] = (labels[0] + 1) % CLASSES  # One is misclassified from the start.
    found = ATTACKS[name](classify, images, labels)
    assert torch.equal(images, before)
    assert 0 <= found.min() < found.max() <= 1
    assert torch.allclose(found[3:4], ATTACKS[name](classify, images[3:4], labels[3:4]))


def test_attacks_on_a_linear_classifier_reach_the_closed_forms():
    torch.manual_seed(0)
    weight = torch.randn(2, 48) * 2
    images = 0.5 + 0.02 * torch.randn(10, 3, 4, 4)

    def classify(points):
        return (points.flatten(1) - 0.5) @ weight.T

    labels = classify(images).argmax(1)
    normal = weight[labels] - weight[1 - labels]
    distance = classify(images).diff().abs()[:, 0] / normal.norm(dim=1)
    for attack, size in [(attacks.fgsm, 0.05), (attacks.bim, 0.06)]:
        moved = (attack(classify, images, labels) - images).flatten(1)
        assert torch.allclose(moved, -size * normal.sign(), atol=1e-6)
    for attack in (attacks.deepfool, attacks.carlini_wagner):
        found = attack(classify, images, labels)
        assert (classify(found).argmax(1) != labels).all()
        assert ((found - images).flatten(1).norm(dim=1) <= 1.25 * distance + 0.015).all()
