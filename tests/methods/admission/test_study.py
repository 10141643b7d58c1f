"""The `admission` study: users' tables, and serving against the event simulator."""

from pathlib import Path

import numpy as np
import pytest

import hwbed
from hwbed import sim
from hwbed.methods import batching
from hwbed.methods.admission.study.episode import LEARNER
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


def test_serving_with_what_breaks_the_theory(tmp_path):
    small = {"repeats": 1, "workload.requests": 1500, "serving.switching_delay_s": 0.2, "scaling": None}
    small["serving.configurations"] = TWO
    results = hwbed.run("admission", overrides=small, out=tmp_path)
    rows = results.summary.set_index("policy")
    ratio, delayed = rows["ratio"], f"{LEARNER}, switching delay"
    assert results.ok and len(rows) == 10 and (rows["fullest_budget_share"] <= 1).all()
    assert ratio[LEARNER] > ratio["only h200-sxm default"] > ratio[delayed] < ratio[f"{delayed}, dwelling"]
    assert rows["lost_share"][delayed] > 0.5 and rows["lost_share"][LEARNER] == 0
    assert ratio[f"{LEARNER}, unknown lengths"] != ratio[LEARNER]
    assert rows["p99_ttft_ms"]["random"] > rows["p99_ttft_ms"]["only h200-sxm default"] > 0
    assert "an hour" in results.conclusion and "With unknown lengths it earns" in results.conclusion


def test_a_run_that_admits_nothing_earns_zero():
    few = {"repeats": 1, "workload.requests": 2, "scaling": None, "serving.unknown_lengths": False}
    results = hwbed.run("admission", overrides=few | {"serving.configurations": TWO})
    assert "($0 an hour)" in results.conclusion and "Give more requests" in results.warnings[0]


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
