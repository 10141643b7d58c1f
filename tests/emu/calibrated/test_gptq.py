import numpy as np
import pytest
import torch

from hwbed import emu
from hwbed.emu.calibrated.gptq import gptq
from hwbed.emu.models.nearest import Int4, nearest, peak_of, restored

FORMATS = [
    *emu.FORMATS.values(),
    emu.get_format("mixfp4", block_size=8),
    emu.get_format("nvfp4", block_size=32, hadamard_seed=1),
    Int4(32),
]
MANY = 10**12  # tokens, so that nothing is shrunk


def problem(tokens=4000, outputs=48, inputs=64):
    """Return weights, and correlated inputs of uneven energy."""
    generator = torch.Generator().manual_seed(0)
    weight, mixing, energy, x = (
        torch.randn(*shape, generator=generator)
        for shape in ((outputs, inputs), (inputs, inputs), (inputs,), (tokens, inputs))
    )
    return weight, x @ (mixing * torch.arange(1, inputs + 1)[:, None] ** -0.7) * (energy / 2).exp()


def by_gptq(weight, hessian, format, tokens=MANY, **options):
    peak = peak_of(weight, format, "w") if isinstance(format, emu.Format) else 0
    return torch.from_numpy(restored(gptq(weight, hessian, tokens, format, peak, **options), "numpy"))


def by_rounding(weight, format):
    return torch.from_numpy(restored(nearest(weight, format, None, "w", "numpy"), "numpy"))


def output_error(weight, rounded, x):
    return float((x @ (rounded - weight).T).square().sum())


@pytest.mark.parametrize("format", FORMATS, ids=repr)
def test_with_uncorrelated_inputs_and_no_search_it_is_rounding_to_nearest(format):
    weight, _ = problem()
    ours, theirs = by_gptq(weight, torch.eye(64), format, search=False), by_rounding(weight, format)
    # That library rounds part of each scale to bfloat16, and INT4's largest value lies on a tie.
    inexact = isinstance(format, Int4) or format.name.endswith("bf16")
    assert torch.isclose(ours, theirs, 1e-5, 1e-6).float().mean() >= (0.95 if inexact else 1)


@pytest.mark.parametrize("format", FORMATS, ids=repr)
def test_it_lowers_the_error_of_the_outputs_and_the_search_lowers_it_further(format):
    weight, x = problem()
    plain, searched = (by_gptq(weight, x.T @ x, format, search=search) for search in (False, True))
    errors = [output_error(weight, each, x) for each in (by_rounding(weight, format), plain, searched)]
    assert errors[1] < 0.5 * errors[0] and errors[2] < errors[1]


@pytest.mark.parametrize("name", ["nvfp4", "mixfp4"])
def test_it_is_optimal_brain_quantization_written_out(name):
    """Each column's error goes to those left, by the inverse of their Hessian. No Cholesky factor is used."""
    weight, x = problem(outputs=6, inputs=32)
    x = x / x.norm(dim=0) * torch.linspace(2, 1, 32)  # so that the columns are in their order already
    hessian = (x.T @ x).double().numpy()
    hessian += 0.01 * hessian.diagonal().mean() * np.eye(32)
    grids = {6: np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])} | ({7: np.arange(8)} if name == "mixfp4" else {})
    multiplier, expected, types = float(weight.abs().max()) / 2688, [], set()

    def attempt(row, start, top):
        row, loss = row.copy(), 0
        scale = torch.tensor(np.abs(row[start : start + 16]).max() / multiplier / top).clamp(max=448)
        values = np.append(grids[top], -grids[top]) * float(scale.to(torch.float8_e4m3fn)) * multiplier
        for i in range(start, start + 16):
            inverse = np.linalg.inv(hessian[i:, i:])
            error = row[i] - values[np.abs(values - row[i]).argmin()]
            row[i:] -= error * inverse[0] / inverse[0, 0]
            loss += error**2 / inverse[0, 0]
        return loss, top, row

    for row in weight.double().numpy():
        for start in (0, 16):
            _, top, row = min(attempt(row, start, top) for top in grids)
            types.add(top)
        expected.append(row)
    np.testing.assert_allclose(by_gptq(weight, x.T @ x, emu.FORMATS[name], search=False), expected, atol=1e-5)
    assert types == set(grids)


def test_a_few_tokens_do_not_make_it_worse_than_rounding_on_others():
    weight, x = problem()[0], torch.randn(2000, 64, generator=torch.Generator().manual_seed(1))
    format, seen = emu.FORMATS["nvfp4"], x[:16].T @ x[:16]
    shrunk, fitted = (by_gptq(weight, seen, format, tokens) for tokens in (16, MANY))
    plain = output_error(weight, by_rounding(weight, format), x)
    assert output_error(weight, shrunk, x) < plain < output_error(weight, fitted, x)


@pytest.mark.parametrize("format", [emu.FORMATS["mixfp4"], emu.FORMATS["mxfp4"], Int4(32)], ids=repr)
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_zeros_dead_inputs_and_extreme_sizes(format, size):
    weight, x = problem()
    weight[:3], x[:, 5:40] = 0, 0
    for hessian in (x.T @ x, torch.zeros(64, 64), torch.ones(64, 64)):
        rounded = by_gptq(weight * size, hessian * size, format) / size
        assert not rounded[:3].any() and emu.qsnr(weight, rounded) > 13
