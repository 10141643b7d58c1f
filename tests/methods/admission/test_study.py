"""The `admission` study: users' tables, and serving against the event simulator."""

from pathlib import Path

import numpy as np
import pytest

import hwbed
from hwbed import sim
from hwbed.methods import batching
from hwbed.methods.admission.study.gateways import RULES
from hwbed.methods.admission.study.policies import LEARNER
from hwbed.methods.admission.study.serving import Targets
from hwbed.methods.admission.study.usage import Usage
from hwbed.sim.results.load import saturated_rate

TWO = [{"gpu": "h200-sxm"}, {"gpu": "rtx-pro-6000-server", "scheduler": "eb"}]


def lengths(seed, mean_input, mean_output, count=6000):
    rng = np.random.default_rng(seed)
    return sim.Traffic(
        *((rng.gamma(2, mean / 2, count) + 1).astype(int) for mean in (mean_input, mean_output))
    )


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("other", [(500, 400), (2000, 100)])
def test_charges_predict_the_simulator_on_other_traffic(gpus, other):
    server, policy = sim.deploy("h200-sxm", "qwen3-8b", tensor_parallel_size=gpus), batching.scheduler("mb")
    usage, traffic = Usage(server, policy, lengths(0, 1000, 220)), lengths(1, *other)
    charged = usage.gpu_seconds(traffic.input_tokens, traffic.output_tokens).mean()
    assert charged == pytest.approx(gpus / saturated_rate(server, traffic, policy), rel=0.1)


def test_kv_charges_are_what_a_full_server_holds():
    server, policy, traffic = (
        sim.deploy("h200-sxm", "qwen3-8b"),
        batching.scheduler("mb"),
        lengths(0, 1000, 220, 20_000),
    )
    table = sim.simulate(server, traffic, policy).requests()
    held = (table["input_tokens"] + table["output_tokens"] / 2) * (
        table["finished_s"] - table["first_token_s"]
    )
    charged = Usage(server, policy, traffic).kv_byte_seconds(traffic.input_tokens, traffic.output_tokens)
    assert charged.sum() == pytest.approx(held.sum() * server.model.kv_bytes(), rel=0.15)


def test_serving_with_what_breaks_the_theory():
    small = {"repeats": 1, "workload.requests": 2000, "serving.switching_delay_s": 0.5, "scaling": None}
    small |= {
        "serving.configurations": TWO,
        "serving.crossover": {"delays_s": [0.5, 30], "budget_shares": [1]},
    }
    results = hwbed.run("admission", overrides=small | {"serving.targets": {"tpot_ms": 25}})
    rows = results.summary.drop_duplicates("policy").set_index("policy")
    ratio, on_time, fixed = rows["ratio"], rows["on_time_share"], "only h200-sxm default"
    assert results.ok and (rows["fullest_budget_share"] <= 1 + 1e-9).all()
    assert ratio["gate"] > ratio[fixed] > ratio["random"] and min(ratio[list(RULES)]) > 0
    assert on_time["gate"] > 0.8 > on_time["random"] and ratio["gate"] > max(ratio[list(RULES)])
    assert ratio["gate, switching delay"] > 0.95 * ratio[fixed] > 5 * ratio[f"{LEARNER}, switching delay"]
    assert rows["lost_share"][f"{LEARNER}, switching delay"] > 0.5 and rows["lost_share"][LEARNER] == 0
    assert 0 < ratio["gate, unknown lengths"] < ratio["gate"]
    assert "an hour" in results.conclusion and "With unknown lengths it earns" in results.conclusion
    assert results.overview["switching"].set_index("delay_s")["switches"][30] == 0  # The run lasts 20 s.
    assert results.claims["role"].tolist()[:3] == ["headline", "control", "detail"]
    assert results.headline.startswith("This run cannot tell")  # One seed detects no control.


def test_a_request_must_meet_every_target():
    targets = Targets(ttft_ms=100, tpot_ms=10, e2el_ms=1000)
    ttft_s, e2el_s, outputs = np.array(
        [[0.09, 0.18, 11], [0.11, 0.2, 11], [0.09, 0.2, 11], [0.09, 1.1, 999], [0.09, 0.09, 1]]
    ).T
    assert targets.met(ttft_s, e2el_s, outputs).tolist() == [True, False, False, False, True]
    assert Targets().met(1e3, 1e6, 2)


def test_a_run_that_admits_nothing_earns_zero():
    few = {"repeats": 1, "workload.requests": 2, "scaling": None, "serving.crossover": None}
    results = hwbed.run("admission", overrides=few | {"serving.configurations": TWO})
    assert results.ok and "($0 an hour)" in results.conclusion


TABLE = "Configuration;Reward;CPU;note\nsmall;1,0;1;x\nsmall;3;1;x\nlarge;4;4;x\n"
SCENARIO = "study: admission\nrepeats: 2\ntable: {file: requests.csv, budget: {cpu: 0.5}, horizon: 400}\n"


@pytest.fixture
def table_run(cli):
    def run(text=TABLE, *arguments):
        Path("requests.csv").write_text(text)
        Path("mine.yaml").write_text(SCENARIO)
        return cli("run", "mine.yaml", "--jobs", 1, *arguments)

    return run


def test_a_users_table_a_sweep_and_the_regret_curves(table_run):
    scaling = "scaling={horizons: [100, 1600], configurations: [2, 3], alphas: [0.1]}"
    done = table_run(TABLE, "--set", scaling, "--set", "sweep={alpha: [0.1, 0.3]}")
    assert done.status == 0 and "The oracle's mixture is 100% small" in done.out
    assert ",600.0," in Path("results/mine/summary.csv").read_text(encoding="utf-8")  # 400 × ½ × 3
    figures = {path.stem for path in Path("results/mine/figures").glob("*.png")}
    assert figures == {"sweep_alpha", "policies", "learning", "regret"}
    slope = float(Path("results/mine/tables/slopes.csv").read_text().splitlines()[1].split(",")[2])
    assert 0 < slope < 0.9


@pytest.mark.parametrize(
    ("text", "setting", "message"),
    [
        (TABLE.replace("3;", "NaN;"), "seed=0", "line 3: reward"),
        (TABLE.replace("4;4", "4;-4"), "seed=0", "line 4: cpu cannot be negative"),
        (TABLE.replace("large", ""), "seed=0", "line 4: configuration is empty"),
        (TABLE.replace("large", "Small"), "seed=0", "line 4: configuration is 'Small', and 'small' above"),
        (TABLE, "table.budget.cpu=-1", "table.budget.cpu: must be greater than 0"),
        (TABLE, "table.budget.memory=1", "configuration, reward, cpu, memory"),
        (TABLE, "table.budget.reward=1", "a name of its own"),
        (TABLE, "orthogonal={}", "table and orthogonal are given"),
        (TABLE, "table=null", "exactly one"),
    ],
    ids=range(9),
)
def test_bad_tables(table_run, text, setting, message):
    done = table_run(text, "--set", setting)
    assert done.status == 2 and message in done.err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("serving.model=qwen3-235b-a22b", "serving.configurations.0: qwen3-235b-a22b does not fit"),
        ("serving.budget.h200-sxm.gpus=-1", "must be greater than 0"),
        ("serving.budget.h200={gpus: 1}", "Did you mean 'h200-sxm'?"),
        ("serving.configurations.1={gpu: l40s}", "l40s needs one"),
        ("serving.configurations.1={gpu: h200-sxm}", "two are called"),
        ("workload.rate=null", "needs arrival times"),
        ("workload.input_tokens=900000", "too long"),
    ],
)
def test_bad_fleets(cli, setting, message):
    done = cli("run", "admission", "--set", setting)
    assert done.status == 2 and message in done.err
