"""PGD stays in its ball, never ends worse than it starts, and finds a known optimum."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oodguard_training.attacks.pgd import pgd, random_start


def images_from(seed):
    return (torch.rand(4, 3, 5, 5, generator=torch.Generator().manual_seed(seed)) * 1.2).clamp(0, 1)


def bumpy(images):
    return (40 * images).sin().flatten(1).sum(dim=1)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    radii=st.lists(st.floats(0, 0.3), min_size=4, max_size=4),
    step=st.floats(0, 0.5),
    steps=st.integers(0, 4),
    start=st.sampled_from(["clean", "random", "given"]),
)
def test_stays_in_the_ball_and_never_ends_worse(seed, radii, step, steps, start):
    images, radius = images_from(seed), torch.tensor(radii)
    begin = random_start(images, radius) if start == "given" else start
    found = pgd(bumpy, images, radius=radius, step=step, steps=steps, start=begin)
    assert ((found - images).abs().amax(dim=(1, 2, 3)) <= radius + 1e-6).all()
    assert found.min() >= 0
    assert found.max() <= 1
    assert (bumpy(found) <= bumpy(images)).all()
    if start == "given":
        assert (bumpy(found) <= bumpy(begin)).all()


def test_reaches_the_corner_that_minimises_a_linear_loss():
    images, weights = images_from(0), images_from(1) - 0.5
    found = pgd(lambda x: (x * weights).sum((1, 2, 3)), images, radius=0.1, step=0.05, steps=5)
    torch.testing.assert_close(found, (images - 0.1 * weights.sign()).clamp(0, 1))


def test_a_random_start_moves_by_whole_levels_over_the_whole_ball():
    images = torch.full((8, 3, 16, 16), 128 / 255)
    moved = (random_start(images, 8 / 255, torch.Generator().manual_seed(0)) - images) * 255
    torch.testing.assert_close(moved, moved.round(), atol=1e-3, rtol=0)
    assert moved.round().unique().tolist() == list(range(-8, 9))


def test_leaves_no_gradient_on_the_network():
    layer = torch.nn.Linear(75, 1)
    pgd(lambda x: layer(x.flatten(1))[:, 0], images_from(0), radius=0.1, step=0.1, steps=2)
    assert layer.weight.grad is None
