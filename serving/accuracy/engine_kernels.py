"""Each engine's kernels timed alone, from the tables in NVIDIA's aiconfigurator-core wheel.

They show how formats, engines and architectures differ, far more finely than whole runs can. The factors that
they give are where the fit to whole runs starts.
"""

import io
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.core.hardware.calibration import SEPARATE
from hwbed.core.hardware.gpu import Gpu, load_gpu
from hwbed.core.models import precision
from hwbed.core.models.layers import BF16, Attention, Precision
from hwbed.serving.accuracy.regression import Evidence
from hwbed.sim.calibration.samples import columns
from hwbed.sim.cost import kernels
from hwbed.sim.cost.attention import Reads, Shape, attention_cost, attention_seconds
from hwbed.sim.cost.constants import Constants, kin_of, l2_cache_bytes, plain_constants
from hwbed.sim.cost.factors import FITTED, Effect, Kin, factors_of
from hwbed.sim.cost.kernels import Real
from hwbed.sim.stacks.stack import load_stack

_TABLE = re.compile(r"/data/(\w+)/\w+/(vllm|sglang|trtllm)/[^/]+/(\w+)_perf\.parquet")
_GPUS = ("a100_sxm", "b200_sxm", "h100_sxm", "h200_sxm", "l40s", "rtx_pro_6000_server")
_PRECISIONS = {
    "bfloat16": BF16,
    "fp8": precision.FP8,
    "fp8_block": precision.FP8_BLOCK,
    "nvfp4": precision.NVFP4,
    "int4_wo": precision.INT4,
    "w4a16_mxfp4": precision.MXFP4,
    "w4a8_mxfp4_mxfp8": precision.MXFP4,
}
_ROWS, _LARGEST_STEP, _NOISE, _NUDGE = 16, 16_384, 0.2, 0.05
Predict = Callable[[Constants], Real]


class Table(NamedTuple):
    gpu: Gpu
    kin: Kin
    measured_s: Floats
    predict_s: Predict

    def evidence(self, effects: tuple[Effect, ...]) -> Evidence:
        factors = factors_of(self.kin, effects)
        constants = plain_constants(self.gpu, SEPARATE).changed(
            {it: factors[it] for it in FITTED if "." in it}
        )
        predicted_s = self.predict_s(constants)
        nudged = (constants.changed({name: constants.value(name) * np.exp(_NUDGE)}) for name in FITTED)
        slopes = np.column_stack([np.log(self.predict_s(each) / predicted_s) for each in nudged]) / _NUDGE
        return Evidence(self.kin, np.log(predicted_s / self.measured_s), slopes, np.full(len(slopes), _NOISE))


def _sample(rows: pd.DataFrame, size: "pd.Series[float]") -> pd.DataFrame:
    """Give each doubling of the size the same say."""
    doubling = pd.Series(np.log2(size[rows.index]), rows.index).round()
    weights = 1 / doubling.map(doubling.value_counts())
    return rows.sample(min(_ROWS, len(rows)), weights=weights, random_state=0, replace=True)


def _products(gpu: Gpu, rows: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, Predict]]:
    is_layer = rows["n"].between(1024, 32768) & rows["k"].between(1024, 32768) & (rows["m"] <= _LARGEST_STEP)
    for name, part in rows[is_layer & rows["gemm_dtype"].isin(list(_PRECISIONS))].groupby("gemm_dtype"):
        part, stored = _sample(part, part["m"]), _PRECISIONS[str(name)]

        def predict(constants: Constants, part: pd.DataFrame = part, stored: Precision = stored) -> Real:
            (m, n, k), rates = (
                columns(part, *"mnk"),
                kernels.dense_rates(gpu, constants, kernels.kernel_of(gpu, stored)),
            )
            read_s, work_s = n * k * stored.bits / 8 / rates.bytes_per_s, 2 * m * n * k / rates.flops_per_s
            return rates.launch_s + kernels.combined_seconds(read_s, work_s, constants.matmul_overlap)

        yield part, predict


def _experts(gpu: Gpu, rows: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, Predict]]:
    """Only balanced routing says how many experts a row touched."""
    slices, groups = rows["moe_tp_size"], rows["moe_ep_size"]
    is_usual = (slices * groups <= 8) & ((slices == 1) | (groups == 1)) & (rows["num_experts"] >= 32)
    is_known = (rows["distribution"] == "balanced") & (rows["num_tokens"] * rows["topk"] >= 2 * groups)
    # Engines multiply MXFP4 by 8-bit activations wherever the GPU can.
    unused = (
        "w4a16_mxfp4" if kernels.kernel_of(gpu, precision.MXFP4).arithmetic == "fp8" else "w4a8_mxfp4_mxfp8"
    )
    formats = rows["moe_dtype"].isin(list(_PRECISIONS.keys() - {unused}))
    for name, part in rows[is_usual & is_known & formats & (rows["num_tokens"] <= _LARGEST_STEP)].groupby(
        "moe_dtype"
    ):
        part, stored = _sample(part, part["num_tokens"]), _PRECISIONS[str(name)]

        def predict(constants: Constants, part: pd.DataFrame = part, stored: Precision = stored) -> Real:
            names = "num_tokens topk num_experts hidden_size inter_size moe_tp_size moe_ep_size"
            tokens, chosen, count, hidden, width, slices, groups = columns(part, *names.split())
            rates = kernels.expert_rates(gpu, constants, kernels.kernel_of(gpu, stored))
            visits, weights = tokens * chosen, 3 * hidden * width / slices / groups
            read_s = np.minimum(visits, count) * weights * stored.bits / 8 / rates.bytes_per_s
            work_s = kernels.combined_seconds(
                read_s, 2 * visits * weights / rates.flops_per_s, constants.matmul_overlap
            )
            visit_s = kernels.routing_seconds(gpu, constants, hidden, width / slices / groups, 1 / groups)
            return rates.launch_s + work_s + visits * visit_s

        yield part, predict


def _attention(gpu: Gpu, rows: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, Predict]]:
    is_latent, has_prefill = "mla_dtype" in rows, bool((rows["isl"] > 1).any())
    rows = rows.assign(num_key_value_heads=1, head_dim=288, window_size=0) if is_latent else rows
    rows = pd.DataFrame({"head_dim": 128, "window_size": 0} | dict(rows.items()))
    tokens = rows["batch_size"] * (rows["isl"] + rows["step"])
    read_bytes = tokens * rows["num_key_value_heads"] * 4 * rows["head_dim"]
    # A benchmark reads one layer's KV over and over, and finds it in L2. A model does not.
    is_real = ~(read_bytes / l2_cache_bytes(gpu)).between(1 / 16, 4) & (tokens <= 4e6)
    if has_prefill:
        is_real = (rows["isl"] >= 128) & (tokens <= 2 * _LARGEST_STEP) & (rows["step"] == 0)
    is_real &= (rows["num_heads"] >= 4) & (rows["window_size"] == 0) & (is_latent | (rows["head_dim"] <= 128))
    is_real &= rows["num_key_value_heads"] <= 8
    for kv_type, part in rows[is_real].groupby("kv_cache_dtype"):
        part = _sample(part, tokens)

        def predict(
            constants: Constants, part: pd.DataFrame = part, kv_bytes: int = 2 - (kv_type == "fp8")
        ) -> Real:
            names = "batch_size isl step num_heads num_key_value_heads head_dim"
            batch, length, step, heads, kv_heads, size = columns(part, *names.split())
            pair_flops = (640 * heads, 2176 * heads) if is_latent else (4 * heads * size,) * 2
            figures: list[Real] = [
                heads,
                kv_heads,
                2 * size,
                *pair_flops,
                "latent" if is_latent else "grouped",
            ]
            cost = attention_cost(gpu, constants, Attention(*figures), layers=1, kv_bytes=kv_bytes)
            if has_prefill:
                reads = Reads(0.0, 0.0, batch * length, batch * length * (length + 1) / 2, length)
                return attention_seconds(cost, Shape(0.0, 0.0, batch, batch * length, length), reads, True)
            reads = Reads(batch * (step + 1), batch * (step + 1) ** 2, 0.0, 0.0, 0.0)
            return attention_seconds(cost, Shape(batch, batch, 0.0, 0.0, 0.0), reads, False)

        yield part, predict


_READERS = {
    "gemm": _products,
    "moe": _experts,
    **dict.fromkeys(
        ("context_attention", "generation_attention", "context_mla", "generation_mla"), _attention
    ),
}


def read_tables(wheel: Path) -> Iterator[Table]:
    """Yield a sample for each GPU, engine, kernel and format, drawn from all the releases that have it."""
    found: dict[tuple[str, ...], list[pd.DataFrame]] = {}
    with zipfile.ZipFile(wheel) as archive:
        for name in sorted(archive.namelist()):
            if (match := _TABLE.search(name)) and match[1] in _GPUS and match[3] in _READERS:
                found.setdefault(match.groups(), []).append(pd.read_parquet(io.BytesIO(archive.read(name))))
    for (label, engine, kernel), parts in found.items():
        gpu = load_gpu(label.replace("_", "-"))
        for part, predict in _READERS[kernel](gpu, pd.concat(parts, ignore_index=True)):
            yield Table(gpu, kin_of(gpu, load_stack(engine)), part["latency"].to_numpy(float) / 1e3, predict)
