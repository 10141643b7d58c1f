"""The shipped factors and bands on the public runs, and the fits that make them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from hwbed import load_gpu, sim
from hwbed.serving.accuracy.bands import as_miss
from hwbed.serving.accuracy.corpus import (
    METRICS,
    MOST_OF_A_FAMILY,
    PublicRun,
    accepted,
    evenly_spaced,
    read_corpus,
)
from hwbed.serving.accuracy.held_out import with_bands
from hwbed.serving.accuracy.public_tables import error_table, stored
from hwbed.serving.accuracy.regression import Priors, problem_of, solve
from hwbed.serving.accuracy.sensitivity import linearised
from hwbed.sim.cost.constants import kin_of
from hwbed.sim.cost.factors import Effect, factors_of
from hwbed.sim.results.widths import Traits
from hwbed.sim.stacks.stack import load_stack

MEANS = ["throughput", "mean_tpot", "mean_ttft"]


@pytest.fixture(scope="module")
def sliced(data):
    """Simulated over measured, and the bands, for a seeded slice. The shipped factors saw these runs."""
    sample = evenly_spaced(read_corpus(data).query("scored == 1"), MOST_OF_A_FAMILY)
    rows = []
    for _, run in accepted(sample.sample(120, random_state=0), data):
        replayed = run.replay()
        ratios = {name: value / run.measured[name] for name, value in run.simulated(replayed).items()}
        rows.append({"run": run.name, **ratios, **replayed.trust().columns()})
    return pd.DataFrame(rows).set_index("run")


def test_the_slice_is_expressed(sliced):
    assert len(sliced) >= 117


@pytest.mark.parametrize(("metric", "most"), [("throughput", 0.12), ("mean_tpot", 0.12), ("mean_ttft", 0.35)])
def test_the_slice_is_near_and_inside_its_bands(sliced, metric, most):
    misses = as_miss(sliced[metric].dropna())
    assert misses.median() <= most
    assert (misses <= sliced[f"{metric}_band"][misses.index]).mean() >= 0.85


def test_the_stored_errors_are_those_of_this_simulator(sliced):
    """Leaving a family out moves a run by a few percent, and makes it worse on the whole."""
    blind = stored("held_out").set_index("run").loc[sliced.index, MEANS]
    assert np.log(blind / sliced[MEANS]).abs().median().max() < 0.08
    assert as_miss(blind["mean_tpot"]).median() > as_miss(sliced["mean_tpot"]).median()


def test_the_stored_bands_hold_for_every_engine_and_vendor():
    inside = error_table().set_index("runs of").filter(like="inside")
    assert inside.loc["all"].between(85, 95).all()
    assert (inside.loc[["vllm", "sglang", "trtllm", "nvidia", "amd"]] >= 75).all(axis=None)


def test_a_fit_finds_a_planted_factor_despite_an_outlier():
    effects = (Effect("attention.*.read"), Effect("dense.*.read"))
    truth, server = (effects[0]._replace(factor=1.5),), sim.deploy("h100-sxm", "qwen3-8b")
    runs = []
    for tokens, clients in ((200, 1), (400, 4), (6000, 16), (6000, 32), (3000, 64), (4000, 48)):
        inputs = np.random.default_rng(0).integers(tokens // 2, tokens, 2 * clients)
        run = PublicRun("", "", server, sim.Traffic(inputs, inputs // 4, concurrency=clients), {})
        runs.append(replace(run, measured=run.simulated(run.replay(truth))))
    runs.append(replace(runs[0], measured={name: 3 * value for name, value in runs[0].measured.items()}))
    priors, found = Priors(effects, np.zeros(2), np.full(2, 0.8)), np.zeros(2)
    for _ in range(4):
        evidence = [linearised(run, priors.with_factors(found), 1.0) for run in runs]
        found = solve(problem_of(evidence, priors, found), priors)
    assert np.exp(found) == pytest.approx([1.5, 1], rel=0.05)


def test_bands_from_other_families_follow_a_known_spread():
    rng, count = np.random.default_rng(0), 3000
    runs = pd.DataFrame(dict.fromkeys(Traits._fields, np.zeros(count)))
    runs = runs.assign(
        family=rng.choice(list("abc"), count), sampled=True, lockstep=rng.integers(0, 2, count)
    )
    runs = with_bands(
        runs.assign(**{name: np.exp(rng.normal(0, 0.1 + 0.2 * runs["lockstep"])) for name in METRICS})
    )
    widths = np.log1p(runs.groupby("lockstep")["throughput_band"].mean())
    assert widths.tolist() == pytest.approx([0.1645, 0.4935], rel=0.1)


def test_a_factor_may_end_with_a_release():
    effect, gpu = Effect("fp8-kv.read", until="2026-04", factor=2.0), load_gpu("h100-sxm")
    kins = (kin_of(gpu, load_stack(stack)) for stack in ("vllm-0.20", "vllm-0.21"))
    assert [factors_of(kin, (effect,))["fp8-kv.read"] for kin in kins] == [2, 1]


@pytest.mark.parametrize("gpu", ["h100-sxm", "b200-sxm"])
def test_fp8_kv_speeds_up_long_decodes_in_the_newest_vllm_as_in_its_kernel_tables(gpu):
    def key_s(**engine):
        return sim.deploy(gpu, "qwen3-8b", **engine).cost.attention[0].key_read_s

    assert 0.45 < key_s(kv_cache_dtype="fp8") / key_s() < 0.8


def test_a_burst_of_short_chats_waits_for_the_api_server(data):
    """A fit: the time to parse a template is found from these runs, among others."""
    rows = read_corpus(data).query("scored == 1 and stack == 'vllm-0.11' and output_tokens == 4")
    runs = [run for _, run in accepted(rows[~rows["family"].str.startswith("gpt_oss")], data)]
    ratios = pd.Series([run.simulated(run.replay())["mean_ttft"] / run.measured["mean_ttft"] for run in runs])
    assert len(ratios) >= 8
    assert as_miss(ratios).median() < 0.3
