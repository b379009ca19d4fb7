"""The shipped ATOM bundle loads, is small, and its torch weights are those of its graph."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_sample_image

from oodguard import Guard
from oodguard.images import decode
from oodguard_training.guards.weights import restore_guard
from oodguard_training.tensors import to_images


@pytest.fixture(scope="module")
def guard():
    return Guard.load("cifar10-atom")


def test_is_at_most_40_megabytes(guard):
    assert sum(file.stat().st_size for file in guard.bundle.path.iterdir()) <= 40e6


def test_the_adversarial_family_reads_the_transformers_blocks(guard):
    stages = restore_guard(guard.bundle).stages(guard.manifest.input)
    assert stages.names == ["blocks.1", "blocks.4", "blocks.7", "blocks.10"]
    assert [layer.shape for layer in stages.read(torch.rand(2, 3, 64, 64))] == [(2, 192)] * 5


def test_rejects_a_flower_and_noise_as_its_torch_weights_do(guard):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    pixels = np.stack([decode(load_sample_image("flower.jpg"), guard.manifest.input), noise])
    verdicts = [guard.predict(image) for image in pixels]
    assert all(verdict.rejected for verdict in verdicts)
    scores = restore_guard(guard.bundle)(to_images(torch.from_numpy(pixels)))[1]
    assert scores.tolist() == pytest.approx([v.ood_score for v in verdicts], abs=0.1)
