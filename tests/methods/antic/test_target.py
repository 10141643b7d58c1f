"""ANTIC's error target. Every comparison with a bound is exact, with no allowance for rounding."""

import numpy as np
import pytest
import torch
from antic_parts import TINY, wave, written

from hwbed.methods import antic
from hwbed.methods.antic import field


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.antic"


def rough(shape):
    """No small network fits these, and no interpolation: noise on a fixed pattern, with one spike."""
    run = 280 + 10 * wave(0, shape) + np.random.default_rng(0).normal(size=(7, *shape))
    run[3].flat[5] += 300
    return run


def decoded(reader):
    return np.array([snapshot for _, snapshot in reader])


@pytest.mark.parametrize("update", ["full", "low-rank", "adapter"])
@pytest.mark.parametrize("shape", [(30, 40), (9, 10, 11), (3, 4)])
def test_by_default_no_point_of_any_snapshot_misses_by_over_a_hundredth(shape, update, path):
    run = rough(shape)
    with antic.Compressor(path, antic.Codec(**TINY, update=update)) as compressor:
        for snapshot in run:
            compressor.add(snapshot)
    reader = antic.Reader(path)
    misses = [np.abs(found - true).max() / true.std() for (_, found), true in zip(reader, run, strict=True)]
    assert 0.009 < max(misses) <= 0.01 and (reader.tolerance, reader.max_error) == (0.01, None)
    np.testing.assert_allclose(reader.frames["max_error"], misses, atol=1e-5)


@pytest.mark.parametrize("selector", [antic.Uniform(every=5), antic.Enstrophy(), antic.Surge(history=1)])
def test_skipped_snapshots_meet_the_bound_too(selector, path):
    run = rough((20, 20))
    reader = written(path, run, selector=selector, tolerance="auto", max_error=0.5)
    assert len(reader.frames) < len(run) and 0.45 < np.abs(decoded(reader) - run).max() <= 0.5
    assert (reader.tolerance, reader.max_error) == (None, (0.5,)) and list(path.parent.iterdir()) == [path]
    np.testing.assert_allclose(reader.at(2.25), 0.75 * reader.at(2) + 0.25 * reader.at(3))


@pytest.mark.parametrize("seed", range(40))
def test_any_bound_is_met_in_any_units_and_after_a_cast_to_the_datas_own_type(seed, path):
    rng = np.random.default_rng(seed)
    dtype, reach = ((np.float32, 30), (np.float64, 300))[seed % 2]
    shape, unit = tuple(rng.integers(1, 14, 2 + seed % 3 // 2)), 10.0 ** rng.uniform(-reach, reach)
    sizes = rng.choice([0, 1e-6, 1, 1, 1], (4, *[1] * len(shape)))  # Some snapshots are constant, or nearly.
    run = (unit * (rng.choice([0, 1e4]) + sizes * rng.standard_t(2, (4, *shape)))).astype(dtype)
    bound = unit * 10 ** rng.uniform(-18 if seed % 5 == 0 else -4, 0)
    found = decoded(written(path, run, selector=antic.Uniform(every=3), max_error=bound, channels=False))
    for each in (found, found.astype(dtype).astype(float)):
        assert np.abs(each - run).max() <= bound


def test_values_whose_differences_overflow_meet_the_bound(path):
    run = 1.1e308 * np.array([wave(0), -wave(0), wave(0)])
    reader = written(path, run, selector=antic.Uniform(every=2), max_error=1e300)
    assert np.abs(decoded(reader) - run).max() <= 1e300


def test_each_channel_has_its_own_bound_and_both_kinds_hold_together(path):
    values = rough((20, 20))[3]
    snapshot = np.stack([1e9 * values, 1e-9 * values.T, 0 * values + 0.1], -1)
    reader = written(path, [snapshot], channels=True, tolerance=0.01, max_error=np.array([1e7, 1, 1]))
    misses, bounds = np.abs(reader.at(0) - snapshot).max((0, 1)), np.array([1e7, 1e-11 * values.std(), 0])
    assert (misses <= bounds).all() and (misses >= bounds / 2).all()


@pytest.mark.parametrize("tolerance", [1e-3, 1e-7])
def test_the_bound_holds_on_a_machine_that_rounds_differently(tolerance, path, monkeypatch):
    run, forward = rough((30, 40)), field.forward
    written(path, run, selector=antic.Uniform(every=3), tolerance=tolerance)
    monkeypatch.setattr(field, "forward", lambda w, x: forward([each.double() for each in w], x.double()))
    misses = np.abs(decoded(antic.Reader(path, device=torch.device("cpu"))) - run)
    assert (misses.max((1, 2)) <= tolerance * run.std((1, 2))).all()


def test_a_smooth_field_on_a_grid_smaller_than_the_network_still_shrinks(path):
    snapshot = wave(0, (32, 32)).astype(np.float32)
    with antic.Compressor(path) as compressor:
        compressor.add(snapshot)
    assert path.stat().st_size < snapshot.nbytes / 6
