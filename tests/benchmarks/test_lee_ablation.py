"""The statistics that the ablation of Lee et al.'s setting rests on."""

import numpy as np
import pytest
import torch
from scipy import stats

from benchmarks import lee_ablation
from benchmarks.lee_ablation import held_out, lid_within_batches


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    monkeypatch.setattr(lee_ablation, "SPLITS", 1)
    torch.manual_seed(0)


def test_the_auroc_and_its_interval_are_those_of_two_shifted_gaussians():
    figures = []
    for _ in range(60):
        scores = torch.randn(3, 200, 1, 1)
        scores[2] += 1
        figures.append([float(part) for part in str(held_out(scores)).split("±")])
    values, widths = np.array(figures).T
    assert values.mean() == pytest.approx(100 * stats.norm.cdf(1 / np.sqrt(2)), abs=0.7)
    assert widths.mean() == pytest.approx(1.96 * values.std(), rel=0.25)


def test_tuning_finds_a_good_candidate_and_gains_nothing_from_noise():
    scores = torch.randn(3, 200, 8, 40)
    assert held_out(scores).placements.mean() == pytest.approx(0.5, abs=0.07)
    scores[2, :, 5] += 1
    assert held_out(scores).placements.mean() > 0.99


def test_lid_within_a_batch_is_near_the_dimension_of_the_data():
    points = torch.randn(200, 3) @ torch.linalg.qr(torch.randn(20, 3)).Q.T
    found = lid_within_batches(points.expand(3, -1, -1))
    assert found.shape == (3, 200, 9)
    assert float(found[..., 0].median()) == pytest.approx(3, abs=0.6)
