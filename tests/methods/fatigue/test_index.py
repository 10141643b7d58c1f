"""The index itself: known values, the alert, and the paper's axioms."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings, strategies as st

from hwbed import InputError
from hwbed.methods.fatigue import PUBLISHED, Preset, repetition


def alerts(indices, **changes):
    """Score a given series of indices, by letting drift alone carry it."""
    preset = replace(PUBLISHED, weights=(0, 0, 1), drift_scale=1, **changes)
    return preset.score(pd.DataFrame({"row": 0, "attention_mean": 0, "entropy": 0, "drift": indices}))


@pytest.mark.parametrize(
    ("signals", "index"),
    [((1, 4.4, 0), 0), ((0, 0, 20), 1), ((0.006, 2.1, 15), 0.741679), ((0.5, 7.5, 10), 0.5)],
)
def test_known_values(signals, index):
    assert PUBLISHED.index(*signals) == pytest.approx(index, abs=5e-7)


def test_the_published_index_has_a_floor_that_drift_lifts_above_the_alert():
    assert PUBLISHED.index(1 / 64, 4.4, [0, 20, 99]) == pytest.approx([0.39375, 0.64375, 0.64375])


def test_hysteresis_and_the_trailing_mean():
    assert alerts([0.45, 0.50, 0.45, 0.41, 0.40, 0.49], window=1).alert.tolist() == [0, 1, 1, 1, 0, 0]
    series = pd.Series(np.random.default_rng(0).random(12))
    np.testing.assert_allclose(alerts(series).smoothed, series.rolling(5, min_periods=1).mean())


def test_repetition():
    assert repetition("a b c a b c a b c") == pytest.approx(4 / 7)
    assert repetition("a a") == repetition("\n" * 9) == 0
    assert repetition(torch.tensor([7] * 6)) == 0.75
    with pytest.raises(InputError, match="one row"):
        repetition(torch.ones(2, 6))


units, amounts = st.floats(0, 1), st.floats(0, 50)
signals = st.tuples(units, amounts, amounts)
presets = st.builds(
    lambda weights, low, width, beta, kappa: Preset(
        weights=np.divide(weights, sum(weights)),
        entropy_band=(low, low + width),
        entropy_scale=beta,
        drift_scale=kappa,
    ),
    st.tuples(*[st.floats(0.01, 1)] * 3),
    *[st.floats(0.1, 20)] * 4,
)
quickly = settings(max_examples=15)


@quickly
@given(presets, signals, units)
def test_axiom_monotonicity(preset, point, step):
    (a, e, d), (low, high), here = point, preset.entropy_band, preset.index(*point)
    farther = e * step if e < low else e + step if e > high else high + step
    assert (
        min(preset.index(a * step, e, d), preset.index(a, farther, d), preset.index(a, e, d + step))
        >= here - 1e-12
    )
    assert preset.index(0.4, low / 2, 0.05) > preset.index(0.5, low / 2, 0.05) > preset.index(0.5, low, 0.05)


@quickly
@given(presets, signals, st.floats(0.01, 100), st.floats(0.01, 100))
def test_axiom_scale_invariance(preset, point, per_nat, stretch):
    rescaled = replace(
        preset,
        entropy_band=np.multiply(preset.entropy_band, per_nat),
        entropy_scale=preset.entropy_scale * per_nat,
        drift_scale=preset.drift_scale * stretch,
    )
    assert rescaled.index(*np.multiply(point, [1, per_nat, stretch])) == pytest.approx(
        preset.index(*point), abs=1e-9
    )


@quickly
@given(presets, st.tuples(units, st.floats(0, 1e30), st.floats(0, 1e30)))
def test_axiom_boundedness(preset, point):
    assert 0 <= preset.index(*point) <= 1


@quickly
@given(presets, signals, signals)
def test_axiom_decomposability(preset, one, other):
    """Changing one signal moves the index by the same amount, whatever the other two are."""
    for which in range(3):
        swap = np.arange(3) == which
        first = preset.index(*np.where(swap, other, one)) - preset.index(*one)
        second = preset.index(*other) - preset.index(*np.where(swap, one, other))
        part = preset.weights[which] * (preset.penalties(*other) - preset.penalties(*one))[which]
        assert (first, second) == pytest.approx((part, part), abs=1e-9)


@quickly
@given(st.lists(units, min_size=8, max_size=30))
def test_axiom_temporal_stability(indices):
    scored = alerts(indices)
    assert (scored.smoothed.diff().abs()[5:] <= 1 / 5 + 1e-12).all()
    assert (
        not scored.smoothed[scored.alert != scored.alert.shift(fill_value=False)]
        .between(0.4, 0.5, "neither")
        .any()
    )
