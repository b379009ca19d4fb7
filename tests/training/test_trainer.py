"""The parts of the training loop, each alone."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_sample_image

from oodguard_training.attacks.adversary import Adversary, TrainingAttack
from oodguard_training.guards.trained import SENTINEL_HANDICAP, build_guard
from oodguard_training.models.trainable import Network, soften
from oodguard_training.train.config import TrainConfig
from oodguard_training.train.distributed import DistributedContext
from oodguard_training.train.feed import Feed, TrainingSet, stream
from oodguard_training.train.mining import mine
from oodguard_training.train.optimizers import (
    build_optimizers,
    orthogonalise,
    rate_factor,
    set_rates,
)
from oodguard_training.train.plan import plan_network, plan_stages
from oodguard_training.train.recipe import VARIED_ATTACK, Mining, Recipe, paper_recipe
from oodguard_training.transforms.augmentation import (
    augment,
    augment_outliers,
    compress_enlarged,
    shift,
    smooth_noise,
)
from oodguard_training.transforms.mining import informative_slice
from oodguard_training.transforms.randomness import Draw
from oodguard_training.transforms.redrawing import REDRAWINGS

CPU = torch.device("cpu")
quick = settings(max_examples=50, deadline=None, derandomize=True)


@pytest.fixture
def draw():
    return Draw(torch.Generator().manual_seed(0), CPU)


def brightness(images):
    return images.mean(dim=(1, 2, 3))


def test_mining_slice_by_hand():
    scores = torch.tensor([0.7, 0.1, 0.9, 0.3, 0.5, 0.2, 0.8, 0.4])
    # Ascending: images 1 5 3 7 4 0 6 2. An eighth of 8 skips one.
    assert informative_slice(scores, 2, 0.125).tolist() == [5, 3]
    assert informative_slice(scores, 2, 0).tolist() == [1, 5]
    assert informative_slice(scores, 2, 0.75).tolist() == [6, 2]


@quick
@given(st.permutations(range(24)), st.integers(0, 6))
def test_mining_keeps_the_images_whose_scores_are_in_the_slice(levels, eighths):
    images = torch.tensor(levels, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 2, 2)
    kept = mine(
        images.split(5), brightness, keep=6, quantile=eighths / 8, context=DistributedContext(CPU)
    )
    wanted = range(3 * eighths, 3 * eighths + 6)
    assert kept[:, 0, 0, 0].tolist() == [level for level in levels if level in wanted]


@quick
@given(st.integers(1, 12), st.integers(1, 30))
def test_every_photo_is_seen_once_an_epoch_whatever_the_batch(count, batch):
    seen = np.concatenate([stream(count, 0, step * batch, batch) for step in range(count)])
    assert (np.sort(seen.reshape(batch, count)) == np.arange(count)).all()


def test_processes_split_a_batch_between_them(draw):
    data = TrainingSet(np.zeros((20, 16, 16, 3), np.uint8), np.arange(20))

    def labels(context):
        return Feed(data, Recipe(batch_size=8), context, seed=0).inliers(3, draw)[1].tolist()

    assert labels(DistributedContext(CPU, 0, 2)) + labels(DistributedContext(CPU, 1, 2)) == labels(
        DistributedContext(CPU)
    )


@pytest.mark.parametrize(("stored", "fed"), [(16, 16), (64, 32), (100, 32)])
def test_photos_are_shrunk_to_the_recipes_side_and_never_enlarged(stored, fed, draw):
    pixels = np.full((8, stored, stored, 3), 200, np.uint8)
    feed = Feed(
        TrainingSet(pixels, np.arange(8), pixels),
        Recipe(batch_size=4, side=32),
        DistributedContext(CPU),
        0,
    )
    for images in (255 * feed.inliers(0, draw)[0], *feed.outliers(0, 4, draw)):
        assert images.shape == (4, 3, fed, fed)
        assert images[:, :, fed // 2, fed // 2].float().round().unique().tolist() == [200]


def test_a_fixed_pool_never_grows(draw):
    pool = np.arange(50, dtype=np.uint8).repeat(16 * 16 * 3).reshape(50, 16, 16, 3)
    feed = Feed(
        TrainingSet(pool, np.arange(50), pool), Recipe(outlier_pool=5), DistributedContext(CPU), 0
    )
    images = torch.cat([chunk for number in range(4) for chunk in feed.outliers(number, 9, draw)])
    assert len(images[:, 0, 8, 8].unique()) == 5


def test_the_papers_attack_leaves_half_of_the_outliers_clean(draw):
    outliers = torch.full((8, 3, 4, 4), 128, dtype=torch.uint8)
    batch = Adversary(outliers, TrainingAttack(share=0.5), draw).next_batch(8, brightness) * 255
    assert torch.equal(batch[4:].round(), outliers[4:].float())
    # Five steps of 2 from a start between -8 and 8.
    assert (batch[:4].min().round(), batch[:4].max().round()) == (120, 126)


def test_the_varied_attack_goes_on_from_its_last_visit_within_each_radius(draw):
    outliers = torch.full((200, 3, 4, 4), 128, dtype=torch.uint8)
    adversary = Adversary(outliers, replace(VARIED_ATTACK, share=1), draw)
    depths = [128 - 255 * brightness(adversary.next_batch(200, brightness)) for _ in range(8)]
    assert depths[0].mean() < depths[1].mean() < depths[-1].mean()
    torch.testing.assert_close(depths[-1], adversary.radii * 255, atol=1e-3, rtol=0)
    assert depths[-1].min() < 2
    assert depths[-1].max() == pytest.approx(8, abs=1e-3)


def test_the_papers_crop_is_a_window_of_the_padded_image(draw):
    image = draw.uniform((1, 3, 32, 32))
    padded = np.pad(image[0].numpy(), ((0, 0), (4, 4), (4, 4)))
    windows = {padded[:, y : y + 32, x : x + 32].tobytes() for y in range(9) for x in range(9)}
    crops = shift(image.expand(900, -1, -1, -1), draw, padding="constant")
    assert {crop.numpy().tobytes() for crop in crops} == windows


@pytest.mark.parametrize("side", [16, 32, 50, 75])
def test_augmented_images_stay_valid_and_vary_in_sharpness(side, draw):
    images, recipe = draw.uniform((1, 3, side, side)).repeat(64, 1, 1, 1), Recipe()
    varied = replace(recipe, augmentation="varied")
    results = [change(images, varied, draw) for change in (augment, augment_outliers)]
    for result in [*results, smooth_noise(images, draw)]:
        assert result.shape == images.shape
        assert 0 <= result.min() <= result.max() <= 1
    for result in results:
        sharpness = brightness(result.diff().abs()) / images.diff().abs().mean()
        assert sharpness.min() < 0.6
        assert sharpness.max() > 1.1


def test_without_mirroring_a_photo_is_never_seen_backwards(draw):
    ramps = torch.linspace(0.2, 0.7, 64).expand(64, 3, 64, 64)
    images = augment(ramps, Recipe(augmentation="varied", mirror=False), draw)
    # The rim may be a reflection. Within it, brightness must still rise from left to right.
    columns = images.mean(dim=(1, 2))[:, 16:48]
    assert (columns.cummax(dim=1).values - columns).max() < 0.02


def test_inliers_get_the_traces_that_a_jpeg_thumbnail_leaves(draw):
    photo = Image.fromarray(load_sample_image("flower.jpg"))
    thumbnail = io.BytesIO()
    photo.resize((64, 64)).save(thumbnail, "JPEG", quality=75)
    clean, marked = (
        torch.tensor(np.array(image.resize((32, 32)))).permute(2, 0, 1)[None] / 255
        for image in (photo, Image.open(thumbnail))
    )
    imitated = compress_enlarged(clean, draw)
    assert np.corrcoef((marked - clean).flatten(), (imitated - clean).flatten())[0, 1] > 0.5


def test_the_papers_recipe_is_the_published_one():
    recipe = paper_recipe("atom", classes=10, photos=50_000)
    assert (recipe.epochs, recipe.batch_size, recipe.outliers) == (100, 64, 128)
    assert (recipe.optimizer, recipe.learning_rate, recipe.weight_decay) == ("sgd", 0.1, 1e-4)
    assert recipe.mining == Mining(4, 0.125)
    assert recipe.attack == TrainingAttack(share=0.5, radius=8 / 255, step=2 / 255, steps=5)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    reference = torch.optim.lr_scheduler.MultiStepLR(optimizer, [50, 75, 90], 0.1)
    for epoch in range(100):
        assert rate_factor(recipe, epoch, 100) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_muon_keeps_singular_vectors_and_evens_out_their_values(shape, draw):
    matrix = draw.normal(shape)
    left, _, right = np.linalg.svd(matrix.numpy(), full_matrices=False)
    values = left.T @ orthogonalise(matrix).numpy() @ right.T
    np.testing.assert_allclose(values, np.diag(values.diagonal()), atol=1e-4)
    np.testing.assert_allclose(values.diagonal(), 1, atol=0.35)


@pytest.mark.parametrize(
    ("name", "millions"), [("densenet-bc-100", 0.8), ("wrn-40-2", 2.2), ("wrn-40-4", 8.9)]
)
def test_networks_have_their_published_size(name, millions):
    network = Network(name, 10, 32)
    assert round(sum(weight.numel() for weight in network.parameters()) / 1e6, 1) == millions
    assert network(torch.rand(2, 3, 32, 32)).shape == (2, 10)


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "test_vit"])
def test_timm_models_take_any_size(name):
    assert Network(name, 4, 48)(torch.rand(2, 3, 100, 100)).shape == (2, 4)


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_softening_averages_overlapping_windows(factor, draw):
    images = draw.uniform((1, 3, 8 * factor, 8 * factor))
    softened = soften(images, 8)
    assert softened.shape == (1, 3, 8, 8)
    first = 3 * factor - (factor + 1) // 2
    window = images[:, :, first : first + 2 * factor, first : first + 2 * factor]
    torch.testing.assert_close(softened[:, :, 3, 3], window.mean(dim=(2, 3)))
    torch.testing.assert_close(soften(torch.ones_like(images), 8), torch.ones(1, 3, 8, 8))


def test_a_stored_guard_that_does_not_ask_for_softening_gets_none(draw):
    guard = build_guard({"method": "atom", "classes": 3, "network": "tiny", "size": 16}).eval()
    images = draw.uniform((2, 3, 64, 64))
    assert torch.equal(guard(images)[0], guard.network(images)[:, :3])


@pytest.mark.parametrize(("size", "seen"), [(32, 112), (128, 128), (200, 208)])
def test_the_default_transformer_gets_whole_patches(size, seen):
    config = TrainConfig("standard", Path("photos"), Path("bundle"), size=size)
    assert plan_network(config).network_size == seen


def test_the_default_transformer_learns_slowest_in_its_first_layers():
    request = TrainConfig("atom", Path("photos"), Path("bundle"), (Path("pool"),))
    stage = plan_stages(request, classes=3, photos=1000)[0]
    network = Network(stage.network, 4, stage.size)
    optimizers = build_optimizers(network, torch.nn.Identity(), stage.recipe)
    set_rates(optimizers, 0.5)
    rate_of = {id(w): group["lr"] for group in optimizers[0].param_groups for w in group["params"]}
    rates = {name: rate_of[id(weight)] for name, weight in network.named_parameters()}
    blocks = np.array([rates[f"backbone.blocks.{depth}.mlp.fc1.weight"] for depth in range(12)])
    np.testing.assert_allclose(blocks[:-1] / blocks[1:], 0.85)
    assert rates["backbone.patch_embed.proj.weight"] < blocks[0]
    assert blocks[-1] <= 0.5 * stage.recipe.learning_rate < rates["head.weight"]


def test_a_joined_score_follows_both_networks_and_passes_gradients_to_both(draw):
    torch.manual_seed(0)
    part = {"method": "atom", "classes": 3, "network": "tiny", "size": 16}
    guard, images = build_guard(part, part), draw.uniform((200, 3, 16, 16))
    scores = guard.separate(images)[1].detach()
    guard.balance(scores, reject_rate=0.1)
    level = guard.centres - guard.scales * torch.tensor([0, SENTINEL_HANDICAP])
    assert (scores > level).sum(dim=0).tolist() == [10, 10]
    joined = guard(images)[1]
    assert (joined[(scores > guard.centres).any(dim=1)] > 0).all()
    joined.sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in guard.parameters())


@pytest.mark.parametrize("side", [16, 50])
@pytest.mark.parametrize("redraw", REDRAWINGS)
def test_a_redrawn_outlier_is_another_image_of_the_same_size(redraw, side):
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(6, 3, side, side, generator=generator)
    redrawn = redraw(images, Draw(generator, images.device))
    assert redrawn.shape == images.shape
    assert redrawn.isfinite().all()
    assert ((redrawn - images).abs().mean((1, 2, 3)) > 0.1).all()
