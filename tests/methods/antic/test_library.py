"""ANTIC's field, optimiser, selectors, solver and compressor."""

import gc
import math
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from antic_parts import TINY, wave, written
from scipy.integrate import solve_ivp

from hwbed import InputError
from hwbed.methods import antic
from hwbed.methods.antic import field, fitting
from hwbed.methods.antic.field import Network, coordinates, forward, merged
from hwbed.methods.antic.soap import Soap
from hwbed.methods.antic.study import exact

SMALL = {"frequencies": 8, "frequency_scale": 1, "width": 12, "layers": 2, "first_steps": 100, "steps": 30}


def kept(selector, snapshots, activities=None):
    rule, found = selector.start(), []
    for t, snapshot in enumerate(snapshots):
        keep = rule(snapshot.reshape(-1, 1), activities and activities[t])
        found += [t - 1] * keep.previous + [t] * keep.current
    return found


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.antic"


@pytest.mark.parametrize("setting", ["overall", "backend"])
def test_a_callers_tf32_is_off_in_training_and_decoding_and_then_back(setting, path, monkeypatch):
    backends, seen = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul), set()

    def watched(*arguments):
        seen.update(backend.fp32_precision for backend in backends)
        return forward(*arguments)

    for module in (field, fitting):
        monkeypatch.setattr(module, "forward", watched)
    for backend in backends:
        backend.fp32_precision = "tf32"
    overall = "high" if setting == "overall" else None
    try:
        if overall:
            torch.set_float32_matmul_precision(overall)
        written(path, [wave(0)]).at(0)
        assert seen == {"ieee"} and [backend.fp32_precision for backend in backends] == ["tf32"] * 2
        assert not overall or torch.get_float32_matmul_precision() == overall
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend in backends:
            backend.fp32_precision = "none"


def test_the_released_network_has_the_released_sizes():
    network = Network(axes=2, outputs=1, frequencies=64, width=64, layers=5)
    assert sum(map(math.prod, network.shapes())) == 25_729
    assert sum(map(math.prod, network.change_shapes(16))) == 11_264


def test_a_zero_change_does_nothing_and_merging_equals_a_side_branch():
    network, generator = Network(2, 1, 4, 6, 2), torch.Generator().manual_seed(0)
    weights, change = network.random_weights(1, generator), network.no_change(2, generator)
    x = coordinates(torch.arange(20), (4, 5))
    assert torch.equal(forward(merged(weights, change), x), forward(weights, x))
    for factor in change[1::2]:
        factor.normal_(generator=generator)
    hidden = torch.cat([(x @ weights[0]).cos(), (x @ weights[0]).sin()], 1)
    for matrix, a, c in zip(weights[1::4], change[::2], change[1::2], strict=False):
        hidden = torch.nn.SiLU()(
            torch.nn.LayerNorm(6, elementwise_affine=False)(hidden @ matrix + hidden @ a @ c)
        )
    np.testing.assert_allclose(forward(merged(weights, change), x), hidden @ weights[-2], atol=1e-5)


def test_without_rotation_the_optimiser_is_torchs_adamw():
    start = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    ours, theirs = Soap([start], 0.1, rotate=False), start.clone().requires_grad_()
    adamw = torch.optim.AdamW([theirs], lr=0.05, weight_decay=0.1)
    for _ in range(12):
        ours.step([ours.parameters[0].detach() ** 3], 0.05)
        theirs.grad = theirs.detach() ** 3
        adamw.step()
    np.testing.assert_allclose(ours.parameters[0].detach(), theirs.detach(), atol=1e-6)


def test_soap_solves_a_rotated_ill_conditioned_problem_that_adamw_does_not():
    generator = torch.Generator().manual_seed(0)
    basis = torch.linalg.qr(torch.randn(8, 8, generator=generator))[0]
    curvature, goal = basis * torch.logspace(0, -3, 8) @ basis.T, torch.randn(8, 8, generator=generator)
    misses = []
    for rotate in (True, False):
        optimizer = Soap([torch.zeros(8, 8)], 0, rotate=rotate)
        for step in range(150):
            optimizer.step([curvature @ (optimizer.parameters[0].detach() - goal)], 0.2 * (1 - step / 150))
        misses.append(float((optimizer.parameters[0].detach() - goal).norm()))
    assert misses[0] < misses[1] / 4


@pytest.mark.parametrize("snapshot", [wave(0), np.zeros((3, 3)), np.full((3, 3), 7.0)])
def test_unchanging_frames_are_kept_once_a_window(snapshot):
    assert kept(antic.Enstrophy(), [snapshot] * 16) == [0, 5, 10, 15]


def test_a_linear_enstrophy_ramp_keeps_every_frame():
    assert kept(antic.Enstrophy(), [math.sqrt(1 + t) * wave(0) for t in range(9)]) == list(range(8))


def test_a_pattern_that_moves_at_constant_enstrophy_is_kept_by_its_correlation():
    # The correlation after n frames is cos 0.2n: 0.92 after two, and 0.83 after three.
    assert kept(antic.Enstrophy(max_flux=1), [wave(0.2 * t) for t in range(8)]) == [0, 2, 4, 6]


def two_pass_rule(snapshots):
    """The released rule, written plainly. It knows the whole run's largest flux."""
    e = np.array([np.mean(each**2) for each in snapshots])
    flux, found, t = np.abs(np.diff(e)), [0], 1
    while t < len(e):
        a = found[-1]
        passes = abs(e[t] - e[a]) / (flux[a] + 1e-8) <= math.sqrt(flux.max() / (flux[a:t].mean() + 1e-8))
        passes &= np.corrcoef(snapshots[t].ravel(), snapshots[a].ravel())[0, 1] >= 0.9
        if not passes and t - 1 > a:
            found.append(t - 1)
            continue
        found += [t] * int(not passes or t - a == 5)
        t += 1
    return found, flux.max()


@pytest.mark.parametrize("seed", range(3))
def test_one_pass_needs_no_future_and_given_the_largest_flux_is_the_released_rule(seed):
    rng = np.random.default_rng(seed)
    sizes, phases = 3 + rng.normal(0, 0.05, 60).cumsum(), rng.exponential(0.12, 60).cumsum()
    sizes[45:] *= 2
    snapshots = [size * wave(phase) for size, phase in zip(sizes, phases, strict=True)]
    expected, largest = two_pass_rule(snapshots)
    assert kept(antic.Enstrophy(max_flux=largest), snapshots) == expected
    whole, early = kept(antic.Enstrophy(), snapshots), kept(antic.Enstrophy(), snapshots[:40])
    assert whole != expected and whole[: len(early)] == early
    for unit in (2.0**-900, 2.0**900):
        assert kept(antic.Enstrophy(), [unit * each for each in snapshots]) == whole


def test_surge_keeps_its_history_then_every_fifth_and_all_of_a_surge():
    levels = [1.0] * 72 + [1.56] * 3 + [1.54] * 11
    expected = [*range(60), 64, 69, 72, 73, 74, 79, 84]
    assert kept(antic.Surge(), [wave(0)] * len(levels), levels) == expected
    assert kept(antic.Surge(), [level * wave(0) for level in levels]) == expected


def test_a_lasting_surge_becomes_the_new_quiet():
    levels = [1.0] * 3 + [9.0] * 18  # Two values move a median of three, and one enters in four frames.
    assert kept(antic.Surge(history=3, patience=4), [wave(0)] * 21, levels) == [*range(11), 15, 20]


@pytest.mark.parametrize("statement", exact.CHECKS)
def test_the_solver_meets_its_closed_forms(statement):
    error, limit = exact.CHECKS[statement]
    assert error("cpu") < limit


def test_a_forced_nonlinear_flow_agrees_with_scipys_integrator():
    n, y = 16, np.arange(16)[:, None] * np.pi / 8
    kx, ky = np.meshgrid(*[np.fft.fftfreq(n, 1 / n)] * 2)
    squares, resolved = kx**2 + ky**2, (abs(kx) < n / 3) & (abs(ky) < n / 3)

    def slope(time, flat):
        w = np.fft.fft2(flat.reshape(n, n))
        psi = w / np.maximum(squares, 1)
        u, v, wx, wy = (np.fft.ifft2(1j * each).real for each in (ky * psi, -kx * psi, kx * w, ky * w))
        change = -np.fft.fft2(u * wx + v * wy) * resolved - (0.02 * squares + 0.1) * w
        return (np.fft.ifft2(change).real - (1 + 9 * time) * 2 * np.cos(2 * y)).ravel()

    flow = antic.KolmogorovFlow(n, viscosity=0.02, force=lambda time: 1 + 9 * time, wavenumber=2, drag=0.1)
    start = flow.random_vorticity(np.random.default_rng(0), speed=2)
    *_, (time, end) = flow.snapshots(start, 3, 0.1)
    expected = solve_ivp(slope, (0, time), start.ravel(), "DOP853", rtol=1e-10, atol=1e-10).y[:, -1]
    np.testing.assert_allclose(end.ravel(), expected, atol=1e-6)


@pytest.mark.parametrize("update", ["full", "low-rank", "adapter"])
def test_each_update_follows_a_moving_wave(update, path):
    truth = [wave(0.2 * t) for t in range(5)]
    reader = written(path, truth, SMALL | {"update": update, "rank": 3}, antic.Uniform(every=2))
    assert reader.frames["update"].tolist() == ["full", update, update]
    misses = np.array([np.sqrt(np.mean((reader.at(t) - truth[t]) ** 2)) / truth[t].std() for t in range(5)])
    assert misses.max() < 0.2  # Standing still would miss by 0.78.
    np.testing.assert_allclose(reader.frames["error"], misses[::2], rtol=1e-4)
    np.testing.assert_allclose(reader.at(2.5), 0.75 * reader.at(2) + 0.25 * reader.at(4), atol=1e-12)


def test_a_warm_start_at_least_halves_a_cold_starts_error(tmp_path):
    warm = written(tmp_path / "warm", [wave(0), wave(0.1)], SMALL)
    cold = written(tmp_path / "cold", [wave(0.1)], SMALL | {"first_steps": SMALL["steps"]})
    assert warm.frames["error"][1] < cold.frames["error"][0] / 2


def test_3d_channels_keep_their_own_scales_names_and_extents(path):
    field, extents = wave(0, (5, 4, 6)), ((0, 1), (-2, 2), (3, 4))
    snapshot = np.stack([1e9 + field, -1e-9 * field, np.full_like(field, 0.1)], -1)
    reader = written(path, [snapshot], SMALL, channels=["p", "q", "r"], extents=extents)
    assert (reader.shape, reader.channels, reader.extents) == ((5, 4, 6, 3), ("p", "q", "r"), extents)
    assert (np.abs(reader.at(0) - snapshot).max((0, 1, 2)) <= [0.4, 4e-10, 0]).all()


@pytest.mark.parametrize("unit", [2.0**-1000, 2.0**1023])
def test_units_do_not_matter(unit, tmp_path):
    plain, scaled = (
        written(tmp_path / str(by), [by * wave(t) for t in range(3)], selector=antic.Enstrophy())
        for by in (1, unit)
    )
    np.testing.assert_allclose(scaled.at(0.5) / unit, plain.at(0.5), atol=1e-12)


def test_constant_frames_are_exact_and_need_no_network(path):
    snapshots = [np.zeros((10, 14)), wave(0), np.full((10, 14), 0.1), np.full((10, 14), 0.1), wave(1)]
    reader = written(path, snapshots, TINY | {"update": "low-rank"})
    assert reader.frames["update"].tolist() == ["constant", "full", "constant", "constant", "low-rank"]
    assert (reader.at(0) == 0).all() and (reader.at(2.3) == 0.1).all()


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_reused_buffer_gives_the_same_file_under_any_torch_mode(wrap, tmp_path):
    buffer = np.empty((10, 14))

    def reusing():
        for t in range(7):
            buffer[:] = wave(0.2 * t)
            yield wrap(buffer)
            buffer[:] = np.nan

    fresh = written(tmp_path / "a", [wave(0.2 * t) for t in range(7)], selector=antic.Enstrophy(max_flux=1))
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        written(tmp_path / "b", reusing(), selector=antic.Enstrophy(max_flux=1))
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert torch.equal(state, torch.get_rng_state())
    assert fresh.frames["time"].tolist() == [0, 2, 4, 6]


def test_a_frame_kept_late_has_its_own_time_and_values(path):
    sizes = [1, 1, 1, -50]  # Only the fourth shows that the third is needed.
    reader = written(path, [size * wave(0) for size in sizes], selector=antic.Enstrophy())
    assert reader.frames["time"].tolist() == [0, 2, 3]
    assert np.abs(reader.at(2)).max() <= 1.5


@pytest.mark.parametrize("selector", [antic.Enstrophy(), antic.Surge(history=3)])
def test_memory_is_flat_in_the_number_of_frames(selector, path):
    codec, snapshot, held = antic.Codec(**TINY, update="low-rank", batch=8), wave(0, (40, 40)), []

    def tensors():
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    gc.freeze()  # What existed before is not searched.
    tracemalloc.start()
    try:
        with antic.Compressor(path, codec, selector, warn_above=None) as compressor:
            for _ in range(3):
                for _ in range(25):
                    compressor.add(snapshot)
                gc.collect()
                held.append((tracemalloc.get_traced_memory()[0], tensors()))
    finally:
        tracemalloc.stop()
        gc.unfreeze()
    assert held[2][0] - held[1][0] < snapshot.nbytes / 2
    assert held[2][1] == held[1][1] > 0


@pytest.mark.parametrize(
    ("snapshot", "options", "message"),
    [
        (np.where(np.eye(10, 14, 3), np.nan, 1), {}, r"at time 1: .*NaN.*10, the first at \(0, 3\)"),
        (np.ma.masked_less(wave(0), 0), {}, "masked"),
        (wave(0) * 1j, {}, "real numbers"),
        (wave(0).T, {}, r"\(14, 10\), but the first was \(10, 14\)"),
        ([[1, 2], [3]], {}, "differ in length"),
        (wave(0), {"time": 0}, "must rise"),
        (wave(0), {"time": math.nan}, "finite"),
        (wave(0), {"activity": 1}, "every snapshot, or with none"),
    ],
)
def test_a_refused_snapshot_leaves_the_run_usable(snapshot, options, message, path):
    with antic.Compressor(path, antic.Codec(**TINY), warn_above=None) as compressor:
        compressor.add(wave(0))
        with pytest.raises(InputError, match=message):
            compressor.add(snapshot, **options)
        compressor.add(wave(1), 0.5)
    reader = antic.Reader(path)
    assert reader.complete and reader.times.tolist() == [0, 0.5]
    with pytest.raises(InputError, match="closed"):
        compressor.add(wave(2), 2)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5,), {}, r"must be \[y, x\]"),
        ((0, 4), {}, "not empty"),
        ((9, 9, 3), {}, "may be 2D with 3 channels, or 3D"),
        ((9, 9, 3), {"channels": ["u", "v"]}, "each of the 3 channels"),
        ((2, 9, 9), {}, "2 channels first"),
        ((9, 9), {"tolerance": 5}, "give `max_error`"),
        ((9, 9), {"max_error": 0}, "max_error must be a finite number, above 0"),
        ((9, 9), {"max_error": "1e-3"}, "max_error must be a finite number"),
        ((9, 9), {"max_error": [1, 2]}, "one for each channel: 1; got 2"),
        ((9, 9), {"extents": [0, 1]}, "pairs"),
        ((9, 9), {"selector": antic.Surge(channel=1)}, "watches channel 1"),
        ((9, 9), {"codec": {"rank": 4}}, "needs update="),
        ((9, 9), {"device": "abacus"}, "device must be"),
        ((9, 9), {"codec": TINY | {"learning_rate": 1e6}}, "diverged"),
    ],
)
def test_a_bad_start_leaves_no_file(shape, options, message, path):
    with pytest.raises(InputError, match=message):
        written(path, [np.random.default_rng(0).random(shape)], **options)
    assert not list(path.parent.iterdir())


def test_a_poor_fit_warns_once(path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        written(path, [wave(0), wave(1)], warn_above=0.1)
    assert [each.category for each in caught] == [antic.FitWarning]
