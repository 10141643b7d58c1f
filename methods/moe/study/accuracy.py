"""The expert layer's simulated time against measured kernels, in the layout of aiconfigurator's table."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.core.hardware.calibration import Calibration
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.tables.reader import Layout, plain_name, read_table
from hwbed.methods.moe.experts import by_gpu, draw_visits
from hwbed.methods.moe.logs import positive
from hwbed.methods.moe.step.job import kernel_constants
from hwbed.sim.calibration.samples import columns
from hwbed.sim.cost.constants import Constants, shipped_peers
from hwbed.sim.cost.kernels import expert_layer_seconds

_SIZES = ("num_tokens", "hidden_size", "inter_size", "topk", "num_experts", "moe_tp_size", "moe_ep_size")
_NAMES = ("gpu", "moe_dtype", "distribution")
_LAYOUT = Layout("expert kernels", (*_NAMES, *_SIZES, "latency_ms"))
_SKEWED = re.compile(r"power_law_(\d+\.?\d*)")
_DRAWS = 32
_TRAINING_TOKENS = 4096
OWN, LEFT_OUT = "its own constants", "other GPUs' constants"


def read_kernels(path: Path) -> pd.DataFrame:
    """Return the BF16 rows whose routing is known and whose experts divide among their GPUs."""
    table = read_table(path, [_LAYOUT])
    rows = pd.DataFrame({name: np.asarray(table.columns[name], str) for name in _NAMES})
    rows = rows.assign(**{name: positive(table, name, whole=True) for name in _SIZES})
    rows["latency_ms"] = positive(table, "latency_ms")
    if (wrong := (rows["topk"] > rows["num_experts"]).to_numpy()).any():
        raise table.error("topk", int(wrong.argmax()), "is more than num_experts.")
    known = rows["distribution"].str.fullmatch(f"balanced|{_SKEWED.pattern}")
    return rows[known & (rows["moe_dtype"] == "bfloat16") & (rows["num_experts"] % rows["moe_ep_size"] == 0)]


def rows_of(kernels: pd.DataFrame, gpu: Gpu) -> pd.DataFrame:
    labels = [label for label in kernels["gpu"].unique() if plain_name(label) == plain_name(gpu.name)]
    return kernels[kernels["gpu"].isin(labels)]


def _visits(distribution: str, tokens: int, k: int, experts: int, rng: np.random.Generator) -> Floats:
    """Return [draws, experts]. The table names a power law; its range, 1 to `tokens`, is our reading."""
    if skewed := _SKEWED.fullmatch(distribution):
        rise = 1 - float(skewed[1]) or 1e-9
        popularity = (1 + rng.random((_DRAWS, experts)) * (tokens**rise - 1)) ** (1 / rise)
        return draw_visits(popularity, k, tokens, rng)
    return np.diff(np.arange(experts + 1) * tokens * k // experts)[None].astype(float)


def _busiest(rows: pd.DataFrame, rng: np.random.Generator) -> Floats:
    """Return the visits and the touched experts of each row's busiest GPU: [2, draws, rows]."""
    found, splits = np.empty((2, _DRAWS, len(rows))), rows["moe_ep_size"].to_numpy()
    groups: dict[Any, Any] = rows.groupby(["distribution", "num_tokens", "topk", "num_experts"]).indices
    for (distribution, tokens, k, experts), at in groups.items():
        drawn = _visits(distribution, tokens, k, experts, rng)
        for gpus in np.unique(splits[at]):
            held = np.array(by_gpu(drawn, gpus))
            found[..., at[splits[at] == gpus]] = np.take_along_axis(held, held[:1].argmax(-1)[..., None], -1)
    return found


def _predicted_ms(rows: pd.DataFrame, busiest: Floats, gpu: Gpu, own: Constants) -> Floats:
    hidden, width, slices, split = columns(rows, "hidden_size", "inter_size", "moe_tp_size", "moe_ep_size")
    # vLLM's kernel clears and sums every token's slots on each GPU, so count as if all were as busy.
    visits, touched = split * busiest
    seconds = expert_layer_seconds(gpu, own, visits, touched, hidden=hidden, width=width, gpus=split * slices)
    return np.asarray(1e3 * seconds.mean(0))


def kernel_errors(rows: pd.DataFrame, gpu: Gpu, rng: np.random.Generator) -> pd.DataFrame:
    """Score one GPU's rows with its own constants, and with constants that never saw this GPU."""
    others = [peer for peer in shipped_peers() if peer.name not in (gpu.name, gpu.measured_on)]
    borrowed = kernel_constants(gpu.model_copy(update={"calibration": Calibration()}), others)
    balanced, busiest = (rows["distribution"] == "balanced").to_numpy(), _busiest(rows, rng)
    subsets = {
        "all": np.ones(len(rows), bool),
        "balanced": balanced,
        "skewed": ~balanced,
        f"{_TRAINING_TOKENS:,} tokens or more": rows["num_tokens"].to_numpy() >= _TRAINING_TOKENS,
    }

    def scores() -> Iterator[dict[str, object]]:
        fitted = kernel_constants(gpu)
        for source, own in ((OWN, fitted), (LEFT_OUT, borrowed)):
            predicted_ms = _predicted_ms(rows, busiest, gpu, own)
            errors = 100 * (predicted_ms / rows["latency_ms"].to_numpy() - 1)
            for subset, chosen in subsets.items():
                if chosen.any():
                    yield {
                        "GPU": gpu.name,
                        "Predicted from": source,
                        "Rows": subset,
                        "Count": int(chosen.sum()),
                        "Median error (%)": np.median(np.abs(errors[chosen])),
                        "90th percentile (%)": np.quantile(np.abs(errors[chosen]), 0.9),
                        "Median bias (%)": np.median(errors[chosen]),
                    }

    return pd.DataFrame(scores())
