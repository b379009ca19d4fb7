from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oodguard_training.attacks import suites
from oodguard_training.attacks.apgd import apgd
from oodguard_training.attacks.square import square
from oodguard_training.attacks.worst_case import Attack, AttackTarget, WorstCase

SHAPE = (3, 6, 8)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def pixels(count, low=0, high=256):
    return torch.randint(low, high, (count, *SHAPE), generator=seeded(), dtype=torch.uint8)


def linear(weights):
    return lambda images: (images * weights).sum(dim=(1, 2, 3))


def target_of(loss, side=128):
    return AttackTarget(loss, loss, torch.device("cpu"), batch_size=3, side=side)


def attacked(clean, target, attacks):
    case = WorstCase.unattacked(clean, target.served(clean / 255))
    for attack in attacks:
        case.attempt(attack, target, torch.arange(len(clean)))
    return case


def strong(target, levels, steps=10):
    return suites.strong(
        target, levels, steps=steps, restarts=1, queries=10, goal=-torch.inf, generator=seeded()
    )


@settings(max_examples=10, derandomize=True, deadline=None)
@given(seed=st.integers(0, 1000), levels=st.integers(1, 40), steps=st.integers(1, 6))
def test_members_of_strong_stay_in_their_ball_and_never_end_worse(seed, levels, steps):
    weights = torch.randn(SHAPE, generator=seeded(seed))

    def rugged(images):
        return linear(weights)((40 * images).sin())

    clean = pixels(4) / 255
    for attack in strong(target_of(rugged), levels, steps):
        found = attack.run(clean, clean)
        assert (found - clean).abs().max() <= levels / 255 + 1e-6, attack.name
        assert 0 <= found.min() <= found.max() <= 1, attack.name
        if attack.name != "apgd_restart":
            assert (rugged(found) <= rugged(clean) + 1e-5).all(), attack.name


@pytest.mark.parametrize("direction", [1, -1])
def test_each_gradient_attack_reaches_the_optimum_of_a_linear_score(direction):
    weights, clean = torch.randn(SHAPE, generator=seeded(1)), pixels(5)
    target = target_of(linear(weights)) if direction == 1 else target_of(linear(weights)).negated()
    loss = target.differentiable
    for attack in [
        suites.paper_attack(loss, seeded()),
        *suites.gradient_attacks(loss, 8, 10, 1, seeded()),
    ]:
        levels = 4 if attack.name == "half_radius" else 8
        optimum = (clean - direction * levels * weights.sign()).clamp(0, 255).byte()
        assert torch.equal(attacked(clean, target, [attack]).pixels, optimum), attack.name


def test_apgd_shrinks_its_step_to_reach_a_minimum_inside_the_ball():
    clean = torch.full((2, *SHAPE), 0.5)
    centre = clean + 0.2 * (torch.rand(clean.shape, generator=seeded()) - 0.5)
    found = apgd(
        lambda x: (x - centre).square().sum(dim=(1, 2, 3)), clean, radius=0.1, steps=60, start=clean
    )
    assert (found - centre).abs().max() < 0.01


def test_square_nears_the_optimum_of_a_linear_score_without_gradients():
    weights, clean = torch.randn(SHAPE, generator=seeded(1)), pixels(4, 30, 220) / 255
    loss = linear(weights)
    found = square(loss, clean, radius=0.1, queries=600, start=clean, generator=seeded())
    assert (loss(clean) - loss(found) > 0.7 * 0.1 * weights.abs().sum()).all()


def test_square_asks_nothing_more_about_images_that_reached_the_goal():
    clean, asked = torch.stack([torch.zeros(SHAPE), torch.ones(SHAPE)]), []

    def loss(images):
        asked.append(len(images))
        return images.mean(dim=(1, 2, 3))

    square(loss, clean, radius=0.1, queries=5, start=clean, goal=0.5, generator=seeded())
    assert asked == [2, 1, 1, 1, 1, 1]


def test_strong_sees_through_a_guard_that_only_detects_the_look_of_noise():
    clean = torch.full((4, *SHAPE), 128, dtype=torch.uint8)

    def score(images):
        # Darkening lowers the score, but any rough image gets a flat, high one.
        rough = images.std(dim=(1, 2, 3)) > 2 / 255
        return torch.where(rough, 100.0, 255 * images.mean(dim=(1, 2, 3)) - 128)

    target = target_of(score)
    paper = attacked(clean, target, [suites.paper_attack(score, seeded())])
    assert paper.scores.tolist() == pytest.approx([0] * 4, abs=1e-3)
    found = attacked(clean, target, strong(target, 8))
    assert found.scores.tolist() == pytest.approx([-8] * 4, abs=1e-3)


def test_strong_sees_through_a_guard_whose_gradients_are_drowned_by_fine_detail():
    clean = pixels(4, 30, 220)

    def score(images):
        detail = images[..., ::2] - images[..., 1::2]
        ripple = torch.sin(1e5 * (detail * 255).round().detach() + 1e4 * (detail - detail.detach()))
        return 255 * images.mean(dim=(1, 2, 3)) + ripple.mean(dim=(1, 2, 3))

    def gain(side):
        target = target_of(score, side)
        attacks = [attack for attack in strong(target, 8) if attack.name != "square"]
        return score(clean / 255) - attacked(clean, target, attacks).scores

    assert gain(side=32).max() < 4
    assert gain(side=64).tolist() == pytest.approx([8] * 4, abs=1e-3)


def test_only_whole_levels_scored_by_the_served_graph_count():
    clean, brightness = pixels(4, 30, 220), linear(torch.ones(SHAPE))
    too_faint = Attack("too faint", lambda images, _: images - 0.4 / 255)
    assert attacked(clean, target_of(brightness), [too_faint]).found_by == ["clean"] * 4

    misleading = replace(target_of(brightness), differentiable=lambda images: -brightness(images))
    case = attacked(clean, misleading, [suites.paper_attack(misleading.differentiable, seeded())])
    assert torch.equal(case.pixels, clean)


def test_images_below_the_goal_are_skipped_and_the_others_credit_their_attack():
    clean = torch.tensor([10, 200], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, *SHAPE)
    target = target_of(lambda images: images.mean(dim=(1, 2, 3)))
    case = attacked(clean, target, [])
    case.attempt(Attack("halve", lambda images, _: images / 2), target, case.short_of(0.5))
    assert case.pixels[:, 0, 0, 0].tolist() == [10, 100]
    assert case.found_by == ["clean", "halve"]
