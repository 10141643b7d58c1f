import numpy as np
import pytest

from hwbed import InputError, sim
from hwbed.methods import batching
from hwbed.methods.batching import controller
from hwbed.sim.engine.policy import HISTORY, Server


@pytest.fixture(scope="module")
def rtx():
    return sim.deploy(
        "rtx-pro-6000-server",
        "qwen3-8b",
        stack="vllm-2025-12",
        max_num_seqs=2048,
        max_num_batched_tokens=18432,
    )


def traffic(clients, seed=0):
    outputs = np.random.default_rng(seed).integers(192, 321, 4000)
    return sim.Traffic(np.full(4000, 520), outputs, concurrency=clients)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("clients", "winner", "loser"), [(32, "mb", "eb"), (2048, "eb", "mb")])
def test_the_winner_changes_with_load_and_the_hybrid_follows(rtx, clients, winner, loser, seed):
    rate = {
        name: sim.simulate(rtx, traffic(clients, seed), batching.scheduler(name)).metrics()[
            "request_throughput"
        ]
        for name in ("mb", "eb", "eb+")
    }
    assert rate[winner] > 1.05 * rate[loser]
    assert rate["eb+"] == pytest.approx(rate[winner], rel=0.03)


def test_the_hybrid_switches_there_and_back(rtx):
    shifting = traffic(np.repeat([20, 1024, 20], [500, 2500, 1000]))
    run = sim.simulate(rtx, shifting, batching.scheduler("eb+", delta=1e-6))
    modes = run.timeline()["exclusive"]
    assert modes[modes.diff() != 0].tolist() == [0, 1, 0]
    assert run.metrics()["mode_switches"] == 2


def test_the_memory_safe_batch_prevents_preemption(rtx):
    lengths = sim.Traffic(np.full(8000, 512), np.random.default_rng(0).geometric(1 / 512, 8000))
    late = {
        name: sim.simulate(rtx, lengths, batching.scheduler(name)).requests()["preemptions"][2000:].sum()
        for name in ("eb", "prefill-first")
    }
    assert late["eb"] < late["prefill-first"] / 20


def settled(deployment, outputs, **settings):
    policy, history = batching.scheduler("eb", **settings), np.zeros((HISTORY, 2), np.int64)
    state = np.array(policy.initial_state)
    for done, output in enumerate(outputs, start=1):
        history[(done - 1) % HISTORY] = 700, output
        policy.decide(
            Server(1000, 500, 0, 0, done, False, used_pages=deployment.limits.memory.pages),
            deployment.limits,
            deployment.cost,
            history,
            state,
        )
    return state


def test_the_controller_settles_on_the_closed_forms(rtx):
    state = settled(rtx, [200] * 3000)
    slots = state[controller.SAFE_BATCH]
    theta = batching.optimal_threshold(batching.linear_cost(rtx, 700, 200, slots), 1 / 200)
    assert state[[controller.MEAN_INPUT, controller.MEAN_OUTPUT]] == pytest.approx([700, 200])
    assert state[controller.THETA] == pytest.approx(theta, rel=1e-3)
    held = 700 + 16 / 2  # A request's last block is half empty.
    assert slots == pytest.approx(
        batching.paper_safe_batch_size(rtx.kv_cache_tokens, held, 1 / 200, theta), abs=1
    )


def test_a_rising_hazard_raises_the_threshold_and_settings_bind_it(rtx):
    rising = np.random.default_rng(0).integers(150, 251, 1000)
    assert settled(rtx, rising)[controller.THETA] > 5 * settled(rtx, [200] * 1000)[controller.THETA]
    assert settled(rtx, rising, theta_min=0.7)[controller.THETA] == pytest.approx(0.7)
    assert settled(rtx, rising, theta=0.9)[controller.THETA] == 0.9


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("ebb", {}, "Did you mean 'eb'"),
        ("mb", {"theta": 0.5}, "no effect"),
        ("eb", {"theta": 1}, "less than 1"),
    ],
)
def test_bad_schedulers(name, settings, message):
    with pytest.raises(InputError, match=message):
        batching.scheduler(name, **settings)
