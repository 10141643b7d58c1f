"""Replays real vLLM runs and prints the simulator's error: the figures of docs/accuracy.md.

HWBED_DATA=DIR .venv/bin/python benchmarks/measured.py
"""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import hwbed
from hwbed import sim
from hwbed.methods import batching

GPUS = {"H200": "h200-sxm", "RTXPRO6000": "rtx-pro-6000-server"}


def replay_grid(data: Path, **calibration: float) -> pd.DataFrame:
    """Return the EB authors' 160 runs, with simulated metrics in columns that start with `sim_`."""
    runs = pd.read_csv(data / "eb_authors/e2e_grid.csv")
    lengths = dict(list(pd.read_csv(data / "eb_authors/request_lengths.csv").groupby("mean_in")))
    gpus = {label: hwbed.load_gpu(name, calibration=calibration) for label, name in GPUS.items()}
    rows = []
    for run in runs.itertuples():
        deployment = sim.deploy(
            gpus[run.gpu], "qwen3-8b", max_num_seqs=run.max_num_seqs, max_num_batched_tokens=run.token_budget
        )
        table = lengths[run.mean_in]
        traffic = sim.Traffic(table["input_tokens"], table["output_tokens"], concurrency=run.concurrency)
        policy = (
            batching.scheduler("mb") if run.scheduler == "MB" else batching.scheduler("eb", theta=run.theta)
        )
        rows.append(sim.simulate(deployment, traffic, policy).metrics())
    return runs.join(pd.DataFrame(rows).add_prefix("sim_"))


def replay_concurrency(data: Path) -> pd.DataFrame:
    """Their lengths were not published, so these are drawn from the same range."""
    runs = pd.read_csv(data / "eb_authors/e2e_concurrency.csv")
    deployment = sim.deploy(GPUS["RTXPRO6000"], "qwen3-8b", max_num_seqs=2048, max_num_batched_tokens=18432)
    outputs = np.random.default_rng(0).integers(192, 321, 4000)
    rows = []
    for run in runs.itertuples():
        policy = batching.scheduler(run.scheduler, **({} if run.scheduler == "MB" else {"theta_min": 0.7}))
        traffic = sim.Traffic(np.full(4000, 520), outputs, concurrency=run.concurrency)
        rows.append(sim.simulate(deployment, traffic, policy).metrics())
    return runs.join(pd.DataFrame(rows).add_prefix("sim_"))


def replay_llama_log(data: Path) -> pd.Series:
    """Return relative errors on LLMServingSim's vLLM 0.19 run of Llama-3.1-8B."""
    path = data / "llmservingsim/vllm_runs/RTXPRO6000/Llama-3.1-8B/requests.jsonl"
    log = pd.read_json(path, lines=True, dtype=False).sort_values("queued_ts")
    deployment = sim.deploy(
        GPUS["RTXPRO6000"], "llama-3.1-8b", stack="vllm-0.19", max_num_seqs=128, max_num_batched_tokens=2048
    )
    traffic = sim.Traffic(log["input_toks"], log["output_toks"], arrival_s=log["queued_ts"])
    metrics = pd.Series(sim.simulate(deployment, traffic, batching.scheduler("mb")).metrics())
    ttft_ms = 1e3 * (log["first_token_ts"] - log["queued_ts"])
    tpot_ms = 1e3 * (log["last_token_ts"] - log["first_token_ts"]) / (log["output_toks"] - 1)
    measured = {
        "mean_tpot_ms": tpot_ms.mean(),
        "mean_ttft_ms": ttft_ms.mean(),
        "p99_ttft_ms": ttft_ms.quantile(0.99),
    }
    return metrics[list(measured)] / pd.Series(measured) - 1


def error(runs: pd.DataFrame, metric: str) -> pd.Series:
    return runs[f"sim_{metric}"] / runs[metric] - 1


def eb_gains(grid: pd.DataFrame) -> pd.DataFrame:
    """Return EB's measured and simulated gain over MB, for each pair of runs."""
    keys = ["gpu", "token_budget", "max_num_seqs", "mean_in"]
    rates = grid.set_index(["scheduler", *keys])[["request_throughput", "sim_request_throughput"]]
    return (rates.loc["EB"] / rates.loc["MB"] - 1).set_axis(["measured", "simulated"], axis=1)


def main() -> None:
    if "HWBED_DATA" not in os.environ:
        sys.exit("Set HWBED_DATA to the folder of measurements; docs/accuracy.md describes it.")
    data = Path(os.environ["HWBED_DATA"])
    pd.options.display.width, pd.options.display.max_columns = 160, None
    grid = replay_grid(data)
    for metric in ("request_throughput", "mean_tpot_ms", "mean_ttft_ms", "p99_ttft_ms", "p99_tpot_ms"):
        errors = 100 * error(grid, metric).abs()
        print(f"\n{metric}, error in percent\n", errors.groupby(grid["gpu"]).agg(["mean", "max"]).round(1))
    gains = 100 * eb_gains(grid)
    gains["miss"] = (gains["simulated"] - gains["measured"]).abs()
    print("\nEB's gain, percent\n", gains.groupby("gpu").agg(["mean", "max"]).round(1))
    bare = replay_grid(data, mixed_kv_reread=0, mixed_padding_ns=0)
    print("\nEB's gain without interference\n", (100 * eb_gains(bare)).groupby("gpu").mean().round(1))
    print("\nMB's preemptions\n", grid[grid["scheduler"] == "MB"][["preemptions", "sim_preemptions"]].sum())
    runs = replay_concurrency(data)
    runs["error"] = (100 * error(runs, "total_token_throughput")).round(1)
    print(
        "\n",
        runs[["concurrency", "scheduler", "total_token_throughput", "sim_total_token_throughput", "error"]],
    )
    print("\nLlama-3.1-8B log, error in percent\n", (100 * replay_llama_log(data)).round(1))


if __name__ == "__main__":
    main()
