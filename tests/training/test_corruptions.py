import colorsys
import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from oodguard_training.transforms.corruptions import (
    CORRUPTIONS,
    SEVERITIES,
    corrupt,
    random_corruptions,
)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def textured(count=2, height=32, width=32):
    noise = np.random.default_rng(0).normal(size=(count, 3, height, width))
    smooth = ndimage.gaussian_filter(noise, (0, 0.7, 1.2, 1.2))
    return torch.tensor(np.round(np.clip(0.5 + smooth, 0, 1) * 255) / 255, dtype=torch.float32)


def as_pillow(image):
    return Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy())


def from_pillow(image):
    return torch.tensor(np.array(image)).permute(2, 0, 1) / 255


def test_there_are_95_variants():
    assert len(set(CORRUPTIONS)) * len(SEVERITIES) == 95


@pytest.mark.parametrize("name", CORRUPTIONS)
@pytest.mark.parametrize("size", [(32, 32), (45, 70), (5, 3)])
def test_every_corruption_is_seeded_and_gives_valid_images(name, size):
    images = torch.cat([textured(2, *size), torch.zeros(1, 3, *size), torch.ones(1, 3, *size)])
    untouched = images.clone()
    for severity in SEVERITIES:
        corrupted = corrupt(images, name, severity, seeded())
        assert corrupted.shape == images.shape
        assert 0 <= corrupted.min() <= corrupted.max() <= 1
        assert torch.equal(corrupted, corrupt(images, name, severity, seeded()))
        if min(size) >= 32:
            assert (corrupted - images).abs().max() > 2 / 255
    assert torch.equal(images, untouched)


def test_gaussian_blur_matches_scipy_and_grows_with_the_image():
    for side, sigma in [(32, 1), (64, 2)]:
        images = textured(1, side, side)
        expected = ndimage.gaussian_filter(images.numpy(), (0, 0, sigma, sigma), mode="nearest")
        np.testing.assert_allclose(corrupt(images, "gaussian_blur", 5), expected, atol=1e-5)


def test_the_strongest_defocus_is_a_box_of_three_pixels():
    images = textured()
    expected = ndimage.uniform_filter(images.numpy(), (1, 1, 3, 3), mode="nearest")
    np.testing.assert_allclose(corrupt(images, "defocus_blur", 5), expected, atol=1e-5)


def test_zoom_blur_matches_scipy():
    plane = textured()[0, 0].numpy()
    zooms = [
        ndimage.affine_transform(plane, np.eye(2) / z, offset=15.5 * (1 - 1 / z), order=1)
        for z in 1 + np.arange(6) / 100
    ]
    expected = np.mean([plane, *zooms], axis=0)
    np.testing.assert_allclose(corrupt(textured(), "zoom_blur", 1)[0, 0], expected, atol=1e-5)


def test_motion_blur_keeps_the_light_of_a_point_and_smears_it_one_way():
    point = torch.zeros(8, 3, 32, 32)
    point[..., 16, 16] = 1
    smeared = corrupt(point, "motion_blur", 5, seeded())
    np.testing.assert_allclose(smeared[..., 16:].sum(dim=(2, 3)), 1, atol=1e-4)
    assert smeared.max() < 0.5


@pytest.mark.parametrize(
    ("name", "severity", "change"),
    [
        ("brightness", 5, lambda h, s, v: (h, s, min(1, v + 0.3))),
        ("saturate", 1, lambda h, s, v: (h, s * 0.3, v)),
        ("saturate", 5, lambda h, s, v: (h, min(1, s * 2.5 + 0.2), v)),
    ],
)
def test_colour_changes_match_colorsys(name, severity, change):
    pixels = [*torch.rand(50, 3, generator=seeded()).tolist(), [0.0] * 3, [0.5] * 3, [1.0] * 3]
    expected = [colorsys.hsv_to_rgb(*change(*colorsys.rgb_to_hsv(*pixel))) for pixel in pixels]
    corrupted = corrupt(torch.tensor(pixels).view(-1, 3, 1, 1), name, severity)
    np.testing.assert_allclose(corrupted.flatten(1), expected, atol=1e-5)


def test_jpeg_is_close_to_pillow():
    image = textured(1, 40, 56)[0]
    file = io.BytesIO()
    as_pillow(image).save(file, "JPEG", quality=40)
    expected = from_pillow(Image.open(file))
    error = (corrupt(image[None], "jpeg_compression", 5)[0] - expected).abs().mean()
    assert error < 0.25 * (image - expected).abs().mean()


def test_pixelate_matches_pillow():
    image = textured()[0]
    box = Image.Resampling.BOX
    expected = from_pillow(as_pillow(image).resize((27, 27), box).resize((32, 32), box))
    np.testing.assert_allclose(corrupt(image[None], "pixelate", 3)[0], expected, atol=1.1 / 255)


@pytest.mark.parametrize(
    ("name", "deviation"),
    [
        ("gaussian_noise", 0.1),
        ("speckle_noise", 0.5 * 0.2),
        ("shot_noise", (0.5 / 50) ** 0.5),
        ("impulse_noise", 0.5 * 0.07**0.5),
    ],
)
def test_noise_has_the_stated_moments(name, deviation):
    noisy = corrupt(torch.full((32, 3, 32, 32), 0.5), name, 5, seeded())
    assert noisy.mean() == pytest.approx(0.5, abs=0.002)
    assert noisy.std() == pytest.approx(deviation, rel=0.03)


def test_random_corruptions_differ_between_images_and_repeat_with_the_seed():
    copies = textured(1).expand(64, -1, -1, -1)
    corrupted = random_corruptions(copies, seeded())
    assert torch.equal(corrupted, random_corruptions(copies, seeded()))
    assert len(corrupted.flatten(1).unique(dim=0)) > len(CORRUPTIONS)
    assert random_corruptions(copies[:0], seeded()).shape == (0, 3, 32, 32)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="'rain'"):
        corrupt(textured(), "rain", 1)
    with pytest.raises(ValueError, match="not 0"):
        corrupt(textured(), "fog", 0)
