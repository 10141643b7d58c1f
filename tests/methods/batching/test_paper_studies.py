import itertools

import numpy as np
import pytest

import hwbed
from hwbed import InputError, load_gpu, sim
from hwbed.methods.batching.study.causes import attribution
from hwbed.methods.batching.study.causes.attribution import FACTORS, SWAPS

STACK = "vllm-2025-12"


def test_shapley_values_are_the_mean_over_every_order():
    values = dict(zip(SWAPS, np.random.default_rng(0).random(len(SWAPS)), strict=True))
    orders, expected = list(itertools.permutations(FACTORS)), dict.fromkeys(FACTORS, 0)
    for order, index in itertools.product(orders, range(len(FACTORS))):
        before, after = (tuple(f for f in FACTORS if f in order[:end]) for end in (index, index + 1))
        expected[order[index]] += (values[after] - values[before]) / len(orders)
    assert attribution.shapley(values) == pytest.approx(expected)


@pytest.mark.parametrize(("stack", "gpu"), [(STACK, "l40s"), ("sglang", "mi300x")])
def test_a_mixture_is_the_same_from_either_side(stack, gpu):
    """So no figure of a GPU escapes the four factors."""

    def served(on):
        return sim.deploy(on, "qwen3-8b", stack=stack)

    slowed = {"slowdowns": {stack: {"dense.bf16.read": 1.5, "dense.bf16.rate": 1.25}}}
    a, b = served("h200-sxm"), served(load_gpu(gpu, calibration=slowed))
    for swap in SWAPS:
        one = served(attribution.swapped(a, b, swap))
        other = served(attribution.swapped(b, a, set(FACTORS) - set(swap)))
        assert (one.cost, one.limits) == (other.cost, other.limits), swap
    read_s, token_s = served(attribution.swapped(a, b, ["bandwidth"])).cost.target.products[0]
    assert (read_s, token_s) == (b.cost.target.products[0].read_s, a.cost.target.products[0].token_s)


@pytest.mark.parametrize(
    ("change", "factor"),
    [
        ({"memory_bandwidth_gb_s": 800}, "bandwidth"),
        ({"calibration": {"interference": 3}}, "attention kernel"),
    ],
)
def test_a_planted_cause_gets_all_the_credit(change, factor):
    gpus = ["rtx-pro-6000-server", {"base": "rtx-pro-6000-server", **change}]
    results = hwbed.run("crossover-causes", overrides={"gpus": gpus, "repeats": 1, "interference": [0, 1]})
    effects = results.overview["causes"].set_index("factor")["effect, points"]
    assert effects[factor] > 5
    assert (effects.drop(factor) == 0).all()


def test_causes_needs_two_different_gpus():
    with pytest.raises(InputError, match="listed twice"):
        hwbed.run("crossover-causes", overrides={"gpus": ["l40s", "l40s"]})


def test_the_papers_findings_stand_beside_their_figures(tmp_path):
    results = hwbed.run("batching-paper", overrides={"repeats": 1}, out=tmp_path)
    claims = results.claims.query("kind == 'claim'")
    assert results.ok
    assert {f"published {figure}" for figure in ("80%", "20%", "+41.9%", "+36.4%", "+22.6%")} <= set(
        claims["expected"]
    )
    # No measurement of this workload is among the data, so it is a test of extrapolation.
    unseen = results.overview["gains_over_mb"].query("experiment.str.contains('128/1024')")
    assert len(unseen) == 2
    assert ((unseen["simulated %"] - unseen["published %"]).abs() < 5).all()
