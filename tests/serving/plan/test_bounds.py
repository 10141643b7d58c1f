"""The search passes over fleets unsimulated. None of those may be one that would have held."""

import numpy as np
import pytest

from hwbed.core.study import Context
from hwbed.serving.plan.draws import draws_of
from hwbed.serving.plan.search import Searcher
from hwbed.serving.plan.settings import Plan
from hwbed.serving.plan.space import Candidate, space_of
from hwbed.serving.plan.trials import Trials
from hwbed.sim import Traffic
from hwbed.sim.results import conversation_capacity
from hwbed.sim.simulation import unshared_tokens

MODELS = ("qwen3-8b", "qwen3-0.6b", "gpt-oss-20b", "qwen3-30b-a3b")
GPUS = ("l40s", "a100-sxm", "h100-sxm", "b200-sxm", "mi300x")
TARGETS = ("p99_ttft_ms", "p99_tpot_ms", "p90_ttft_ms", "mean_ttft_ms", "mean_tpot_ms", "p95_e2el_ms")
TARGETS += ("median_tpot_ms", "p99_itl_ms", "median_ttft_ms", "p95_tpot_ms")


def random_plan(rng):
    def pick(*values):
        return values[rng.integers(len(values))]

    workload = {
        "requests": pick(300, 1300, 1300),
        "input_tokens": pick(
            200, 3000, {"lognormal": {"mean": 1000, "sigma": 0.8}}, {"uniform": [20, 6000]}, 30
        ),
        "output_tokens": pick(2, 60, {"gamma": {"mean": 100, "shape": 2}}, {"uniform": [1, 300]}),
        "rate": pick(3, 20, 60, 200),
    }
    workload |= pick({}, {}, {"burstiness": 0.3}, {"conversation": {"turns": 3, "think_s": 1}})
    model = pick(*MODELS)
    search = {
        "stack": [pick("vllm", "vllm", "sglang", "trtllm")],
        "scheduler": [pick("default", "default", "eb", "eb+", "pd")],
        "max_num_batched_tokens": [pick(512, 2048, 8192)],
        "max_num_seqs": [pick(16, 128, 512)],
        "speculative_config": [pick("none", "none", {"method": "ngram", "num_speculative_tokens": 3})],
        "tensor_parallel_size": [1, 2],
        "max_gpus": 16,
    }
    gpus = [{"gpu": pick(*GPUS), "price_per_hour": 1}]
    targets = dict.fromkeys(rng.choice(TARGETS, 2, replace=False).tolist(), 1000000000.0)
    return Plan.model_validate(
        {"model": model, "workload": workload, "targets": targets, "gpus": gpus, "search": search}
    )


def passed_over(seed):
    """Set the targets just above what a random fleet reaches. Return the ways in which it was passed over."""
    rng = np.random.default_rng(seed)
    plan = random_plan(rng)
    draws = draws_of(plan, Context(seed=seed))
    shapes = [shape for layout in space_of(plan).layouts for shape in layout.shapes if shape.server]
    if not (shapes := [shape for shape in shapes if shape.most >= shape.fewest]):
        return None
    shape, loose = shapes[rng.integers(len(shapes))], Trials(draws, plan.targets, 0.9)
    fleets = (Candidate(shape, replicas) for replicas in range(shape.fewest, shape.most + 1))
    if (candidate := next((each for each in fleets if loose.holds(each, 0.5)), None)) is None:
        return None
    candidate = Candidate(shape, min(candidate.replicas + int(rng.integers(3)), shape.most))
    level, values = (0.5, 0.9)[seed % 2], loose.of(candidate).values
    for slack in (1.001, 1.3, 1.6, 2, 3, 5):
        trials = Trials(draws, {name: max(slack * value, 1e-6) for name, value in values.items()}, 0.9)
        if trials.holds(candidate, level):
            searcher = Searcher(trials, shape)
            bands = searcher.bounds.of(shape.layout).least_bands(shape.has_pools)
            ways = {
                "bound": searcher.bounds.replicas(shape, level) > candidate.replicas,
                "screen": searcher.screen.rules_out(candidate, level, bands),
            }
            return [way for way, does in ways.items() if does]
    return None


def test_no_fleet_that_holds_is_passed_over(monkeypatch):
    monkeypatch.setattr(conversation_capacity, "_MOST_TURNS", 5000)  # Finding a capacity takes most time.
    found = {seed: passed_over(seed) for seed in (*range(12), 96)}
    assert {seed: ways for seed, ways in found.items() if ways} == {}
    assert sum(ways is not None for ways in found.values()) >= 6


@pytest.mark.parametrize("rate", [20, 200])
def test_the_bound_is_near_enough_to_save_simulations(rate):
    workload = {"requests": 1000, "input_tokens": 2000, "output_tokens": 100, "rate": rate}
    search = {"tensor_parallel_size": [1], "pipeline_parallel_size": [1], "scheduler": ["default"]}
    gpus = [{"gpu": "h100-sxm", "price_per_hour": 1}]
    plan = Plan.model_validate(
        {"model": "qwen3-8b", "workload": workload, "targets": {"p99_tpot_ms": 500}, "gpus": gpus}
        | {"search": search}
    )
    (layout,), trials = space_of(plan).layouts, Trials(draws_of(plan, Context()), plan.targets, 0.9)
    shape = layout.shapes[0]
    needed = rate / trials.capacity(Candidate(shape, 1))
    assert 0.6 * needed < Searcher(trials, shape).bounds.replicas(shape, 0.5) <= needed


def test_a_later_turn_computes_only_what_it_adds():
    turns = Traffic(
        [100, 50, 160], [20, 5, 10], arrival_s=[0, 0, 0], conversation=[0, 1, 0], think_s=[0, 0, 1]
    )
    assert unshared_tokens(turns).tolist() == [100, 50, 41]  # An answer's last token has no KV yet.
