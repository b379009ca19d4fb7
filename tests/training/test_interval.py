"""The bound is sound: no corner of a tiny box, no attack and no rounding ever beats it."""

import itertools

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oodguard_training.attacks.pgd import pgd
from oodguard_training.export.guard import FromPixels
from oodguard_training.export.tracing import trace
from oodguard_training.guards.hardened import CertifiedScore
from oodguard_training.models.interval import Box, IntervalNetwork, Layer, Shape, shrink
from oodguard_training.tensors import to_images

SHAPES = [Shape(4, 4, 2, 1, absolute=True), Shape(6, 3, 1, 1, 4), Shape(8, 4), Shape(1, 1)]
SIDES = st.sampled_from([16, 32, 45, 64, 100])


def random_score(seed):
    torch.manual_seed(seed)
    return CertifiedScore(IntervalNetwork(SHAPES)).requires_grad_(False)


def random_pixels(seed, count, height, width):
    return np.random.default_rng(seed).integers(0, 256, (count, height, width, 3), np.uint8)


@given(st.integers(1, 70), st.integers(1, 70))
@settings(max_examples=20)
def test_shrinking_takes_the_mean_of_each_area(height, width):
    image = np.random.default_rng(height).random((height, width))
    areas = np.kron(image, np.ones((32, 32))).reshape(32, height, 32, width)
    shrunk = shrink(torch.from_numpy(image)[None, None])[0, 0]
    assert shrunk.numpy() == pytest.approx(areas.mean(axis=(1, 3)), abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_one_layers_bound_is_the_extreme_of_its_corners(seed):
    torch.manual_seed(seed)
    layer, box = Layer(2, Shape(5, 2)), Box.around(torch.rand(1, 2, 2, 2), 0.2)
    choices = torch.tensor(list(itertools.product([False, True], repeat=8))).view(-1, 2, 2, 2)
    sums, bound = layer(torch.where(choices, box.high, box.low)), layer.bound(box, rounding=False)
    torch.testing.assert_close(bound.high[0], sums.amax(0))
    torch.testing.assert_close(bound.low[0], sums.amin(0))


@given(st.integers(0, 1000), SIDES, SIDES)
@settings(max_examples=10)
def test_no_corner_of_a_tiny_box_beats_the_bound(seed, height, width):
    network = random_score(seed).network.double()
    image = torch.rand(1, 3, height, width).double()
    free = torch.randperm(image.numel())[:7]
    corners = image.flatten().repeat(2**7, 1)
    corners[:, free] = torch.tensor(list(itertools.product([0.0, 1.0], repeat=7))).double()
    corners = corners.view(-1, 3, height, width)
    highest = network.highest(Box(corners.amin(0, True), corners.amax(0, True)))
    assert (network(corners) <= highest + 1e-6).all()


@given(st.integers(0, 1000), SIDES, st.integers(1, 8))
@settings(max_examples=10)
def test_no_attack_beats_the_bound(seed, side, levels):
    score, pixels = random_score(seed), random_pixels(seed, 4, side, side)
    images = to_images(torch.from_numpy(pixels))
    attacked = pgd(score, images, radius=levels / 255, step=0.25 * levels / 255, steps=10)
    assert (score(attacked) < score(images)).all()
    assert (score(attacked) >= score.lower_bound(pixels, levels)).all()


@pytest.mark.parametrize(("height", "width"), [(224, 224), (50, 75)])
def test_the_margin_covers_the_graphs_rounding_and_little_more(height, width):
    score, pixels = random_score(0), random_pixels(0, 16, height, width)
    score.slope.fill_(30)
    score.intercept.fill_(-1000)
    graph = trace(FromPixels(score), {"pixels": torch.from_numpy(pixels[:2])}, ["score"])
    session = onnxruntime.InferenceSession(
        graph.SerializeToString(), None, ["CPUExecutionProvider"]
    )
    margins = session.run(None, {"pixels": pixels})[0] - score.lower_bound(pixels, 0).numpy()
    assert 0 < margins.min() <= margins.max() < 0.01 * score.slope
