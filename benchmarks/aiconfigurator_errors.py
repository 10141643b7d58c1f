"""NVIDIA AIConfigurator's errors on the public runs that hwbed is scored on.

Each run goes to its single-point estimate for an aggregated server. What it predicts, over what was
measured, is written to serving/accuracy/aiconfigurator.csv. The first run installs it under build/.

Its `ctx_tokens` is the prefill that it charges to every mixed step, where an engine's token budget is only
a cap. Its default, one prompt, gives it a smaller TTFT error, so budgets are passed only on request.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from nvidia_tools import ENVIRONMENT, OFFLINE, installed_python

from hwbed.core.models.catalog import load_model
from hwbed.serving.accuracy.corpus import evenly_spaced, read_corpus
from hwbed.sim.calibration.published import data_folder
from hwbed.sim.server.speculation import SpeculativeConfig

HERE = Path(__file__).resolve().parent
TABLE = HERE.parent / "serving/accuracy/aiconfigurator.csv"
METRICS = ["throughput", "mean_tpot", "mean_ttft"]
SYSTEMS = {
    gpu: gpu.replace("-", "_")
    for gpu in ("a100-sxm", "b200-sxm", "gb200", "h100-sxm", "h200-sxm", "l40s", "rtx-pro-6000-server")
}
MODES = {
    "bf16": ("bfloat16", "bfloat16"),
    "fp8": ("fp8", "fp8"),
    "nvfp4": ("nvfp4", "nvfp4"),
    "int4": ("int4_wo", "int4_wo"),
}
"""Its names for the precision of dense layers and of experts."""
FP8_MODES = {"Qwen": ("fp8_block", "fp8_block"), "nvidia": ("fp8_static", "fp8")}
"""The same for published FP8 checkpoints, by publisher."""


def precisions(row: Any, folder: Path) -> dict[str, str]:
    """Name only what it would not read from the folder, which may hold another checkpoint of the model."""
    model, keys = load_model(folder), {}
    stored = {matrix.precision.name for matrix in model.matrices()}
    published = next((name for name in ("nvfp4", "mxfp4", "int4", "fp8") if name in stored), "bf16")
    if published != row.weights:
        modes = MODES[row.weights]
        if row.model.endswith("-FP8"):
            modes = FP8_MODES.get(row.model.split("/")[0], modes)
        keys["gemm_quant_mode"], keys["moe_quant_mode"] = modes
    if row.weights == "mxfp4" and row.gpu in ("b200-sxm", "gb200") and row.engine == "trtllm":
        keys["moe_quant_mode"] = "w4a8_mxfp4_mxfp8"  # Its search chooses this, and its estimate does not.

    if pd.isna(row.kv_dtype):  # Unknown, so its own rule holds.
        fp8_kv = row.weights in ("fp8", "nvfp4")
    else:
        fp8_kv = row.kv_dtype == "fp8" or (model.fp8_kv and published == row.weights)
    keys["kvcache_quant_mode"] = "fp8" if fp8_kv else "bfloat16"
    if not fp8_kv:
        keys["fmha_quant_mode"] = "bfloat16"
    elif published == "bf16" and row.engine != "vllm":
        keys["fmha_quant_mode"] = "fp8"  # as it would infer from the quantized checkpoint
    return keys


def question(row: Any, data: Path, with_budget: bool) -> dict[str, Any]:
    """Return the arguments of `cli_estimate`."""
    folder = (data / "model-folders" / row.config).resolve()
    share = 0.9 if str(row.length_spread).startswith("uniform") else 1.0
    prompt = round(share * row.input_tokens)
    batch = math.ceil(row.concurrency / (row.dp * row.pp))  # It counts for one rank and one stage.
    keys = {
        "model_path": str(folder),
        "system_name": SYSTEMS[row.gpu],
        "backend_name": row.engine,
        "backend_version": "current",  # the oldest that it accepts, and so the nearest
        "isl": prompt,
        "osl": round(share * row.output_tokens),
        "batch_size": batch,
        "tp_size": int(row.tp),
        "pp_size": int(row.pp),
        "attention_dp_size": int(row.dp),
        "moe_ep_size": int(row.ep),
        "moe_tp_size": int(row.tp * row.dp / row.ep),
    }
    if with_budget and pd.notna(row.max_num_batched_tokens):
        keys["ctx_tokens"] = min(int(row.max_num_batched_tokens), batch * prompt)
    if str(row.speculative).startswith("mtp:"):
        drafts = int(row.speculative.removeprefix("mtp:"))
        rates = SpeculativeConfig(method="mtp", num_speculative_tokens=drafts).rates()
        keys |= {"nextn": drafts, "nextn_accepted": sum(rates)}  # It has no default, so it gets hwbed's.
    return keys | precisions(row, folder)


def ask(questions: list[dict[str, Any]], environment: Path) -> list[dict[str, Any]]:
    done = subprocess.run(
        [installed_python(environment), HERE / "aiconfigurator_job.py"],
        input=json.dumps(questions),
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | OFFLINE,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def measured(rows: pd.DataFrame) -> pd.DataFrame:
    """Medians stand for the means where a source has no mean TPOT, as in hwbed's own score."""
    has_means = rows["mean_tpot_ms"].notna()
    latencies = {
        f"mean_{name}": rows[f"mean_{name}_ms"].where(has_means, rows[f"median_{name}_ms"])
        for name in ("tpot", "ttft")
    }
    return pd.DataFrame({"throughput": rows["output_throughput"], **latencies})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--environment", type=Path, default=ENVIRONMENT, help="where it is installed")
    parser.add_argument("--with-budget", action="store_true", help="pass token budgets as ctx_tokens")
    options = parser.parse_args()
    if (data := data_folder()) is None:
        sys.exit("error: this needs HWBED_DATA. docs/accuracy.md says how to lay it out.")
    rows = evenly_spaced(read_corpus(data).query("scored == 1"), 8).set_index("run_id")
    has_gpu = rows["gpu"].isin(SYSTEMS)
    asked = rows[has_gpu & rows["concurrency"].notna()]
    questions = [question(row, data, options.with_budget) for row in asked.itertuples()]
    answers = pd.DataFrame(ask(questions, options.environment), index=asked.index)
    # It fills every rank alike, so it may serve more clients than the run had.
    answers["throughput"] *= asked["concurrency"] / answers["clients"]
    expressed = answers[answers["mode"].notna()]
    ratios = expressed[METRICS] / measured(rows.loc[expressed.index])
    ratios.to_csv(TABLE, index_label="run", float_format="%.3g")

    print(f"AIConfigurator expresses {len(expressed)} of {len(rows)} runs.")
    print(expressed.value_counts(["mode", "database"]).to_string())
    print(f"\nNot expressed:\n{(~has_gpu).sum():>4}  It lacks the GPU.")
    print(f"{has_gpu.sum() - len(asked):>4}  The run is not a closed loop.")
    if "reason" in answers:
        for reason, count in answers["reason"].str.split(r"\. ").str[0].value_counts().items():
            print(f"{count:>4}  {reason}")
    print("\nMedian errors, estimated against measured: the larger of the ratio and its inverse, less one")
    for name, errors in (np.maximum(ratios, 1 / ratios) - 1).items():
        print(f"{name:<12}{errors.median():>7.1%} on {errors.count()} runs")


if __name__ == "__main__":
    main()
