"""The default step size, against laws that are known exactly."""

import pytest
import torch
from scipy import stats

from hwbed.methods import mmfld


def particles(functional, domain, temperature=1.0, steps=120, count=1000):
    generator = torch.Generator().manual_seed(0)
    options = {"temperature": temperature, "steps": steps, "generator": generator}
    return mmfld.minimize(functional, domain, count, **options).particles


@pytest.mark.parametrize(("half_width", "sd"), [(50, 1), (1e6, 1e3), (1e-3, 1e-5)])
def test_a_gaussian_in_a_box_of_any_size(half_width, sd):
    x = particles(lambda x: (x / sd - 3).square().mean() / 2, mmfld.Box([-half_width], [half_width]))
    assert stats.kstest(x[:, 0], stats.norm(3 * sd, sd).cdf).statistic < 0.06


def test_a_narrow_stiff_coordinate_beside_a_wide_flat_one():
    x = particles(lambda x: (x[:, 1] / 0.01).square().mean() / 2, mmfld.Box([-1e4, -1], [1e4, 1]))
    assert x[:, 1].std() == pytest.approx(0.01, rel=0.1)


def test_a_posterior_of_counts_on_the_simplex():
    counts = torch.tensor([300.0, 20, 2], dtype=torch.float64)
    x = particles(lambda x: -(x.log() @ counts).mean(), mmfld.Simplex(3))
    for column, count in zip(x.T, counts.tolist(), strict=True):
        assert stats.kstest(column, stats.beta(count + 1, 324 - count).cdf).statistic < 0.06


def test_a_stiff_moment_does_not_oscillate():
    x = particles(lambda x: 1e4 * (x.mean(0) - 0.3).square().sum(), mmfld.Ball(2), temperature=0.1)
    assert x.mean(0).tolist() == pytest.approx([0.3, 0.3], abs=0.002)


def test_a_kink():
    x = particles(lambda x: x.abs().mean(), mmfld.Box([-30], [30]), steps=500)
    assert stats.kstest(x[:, 0], stats.laplace.cdf).statistic < 0.06


def test_with_no_temperature_the_particles_reach_the_minimum():
    target = torch.tensor([[0.7, 0.1], [0.1, 0.3]], dtype=torch.float64)
    x = particles(lambda x: 1e-6 * (x - target).square().mean(), mmfld.Spectraplex(2), 0, count=100)
    assert (x - target).abs().median() < 1e-3
