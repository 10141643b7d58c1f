"""Kernels timed alone, with their shapes in the table: aiconfigurator's and `hwbed measure`'s."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.layers import Arithmetic, Attention
from hwbed.core.models.precision import NVFP4_BITS
from hwbed.sim.calibration import samples
from hwbed.sim.calibration.samples import Samples, columns, groups_of, thinned
from hwbed.sim.calibration.source import Source
from hwbed.sim.cost import kernels
from hwbed.sim.cost.attention import Reads, Shape, attention_cost, attention_seconds
from hwbed.sim.cost.collectives import all_reduce_rates
from hwbed.sim.cost.constants import MEASURED_UNDER, Constants, attention_kernel, l2_cache_bytes
from hwbed.sim.cost.kernels import Real
from hwbed.sim.results.coverage import Extent
from hwbed.sim.stacks.stack import load_stack

_FORMATS: dict[str, tuple[Arithmetic, float]] = {  # with bytes per weight
    "bfloat16": ("bf16", 2),
    "float16": ("bf16", 2),
    "fp8": ("fp8", 1),
    "nvfp4": ("fp4", NVFP4_BITS / 8),
}
_LARGEST_STEP = 16384


class Prefill(NamedTuple):
    """The prefill chunks of each row, in one layer."""

    chunks: Real = 0.0
    tokens: Real = 0.0
    longest: Real = 0.0
    keys: Real = 0.0
    pairs: Real = 0.0
    most_keys: Real = 0.0


def _preferring(rows: pd.DataFrame, wanted: "pd.Series[bool]") -> pd.DataFrame:
    """Keep the shapes that real models have, if the table has any."""
    return rows[wanted] if wanted.any() else rows


def _by_format(
    source: Source, rows: pd.DataFrame, column: str
) -> Iterator[tuple[Arithmetic, float, pd.DataFrame]]:
    names = rows[column].str.lower() if column in rows else pd.Series("bfloat16", rows.index)
    for name, part in rows.groupby(names):
        if name not in _FORMATS:
            source.note(f"its '{name}' rows are left out. Known formats: {', '.join(_FORMATS)}.")
        elif getattr(source.gpu.tflops, _FORMATS[str(name)][0]) is None:
            source.note(f"its {name} rows are left out, since the profile has no such rate under `tflops`.")
        else:
            yield *_FORMATS[str(name)], part


def matmul_samples(
    seconds: Floats, m: Floats, weights: Floats, arithmetic: Arithmetic, weight_bytes: float, groups: Real
) -> Samples:
    def predict(gpu: Gpu, constants: Constants) -> Real:
        flops_per_s, launch_s = kernels.matmul_rates(gpu, constants, arithmetic)
        read_s = weights * weight_bytes / kernels.weight_bytes_per_s(gpu, constants)
        compute_s = 2 * m * weights / flops_per_s
        return launch_s + kernels.combined_seconds(read_s, compute_s, constants.matmul_overlap)

    return Samples(samples.MATMUL, seconds, predict, groups)


def read_matmuls(source: Source) -> Iterator[Samples]:
    rows = source.rows(positive=("m", "n", "k", "latency_ms"))
    is_layer = rows["n"].between(1024, 32768) & rows["k"].between(1024, 32768)
    rows = _preferring(rows, is_layer & (rows["m"] <= _LARGEST_STEP))
    bf16_rate = 0.0
    for arithmetic, weight_bytes, part in _by_format(source, rows, "gemm_dtype"):
        rates = 2e3 * part["m"] * part["n"] * part["k"] / part["latency_ms"]
        source.check_peak(rates / (getattr(source.gpu.tflops, arithmetic) * 1e12), f"tflops.{arithmetic}")
        if arithmetic == "bf16":
            bf16_rate = float(rates.quantile(0.99))
        elif rates.quantile(0.99) < bf16_rate:
            source.note(
                f"its {arithmetic} rows are left out: they peak below BF16, so they time a fallback kernel."
            )
            continue
        # Tables are densest where steps are small. Give each doubling of the tokens the same say.
        doublings = part.groupby(np.log2(part["m"]).round())
        part = thinned(doublings.sample(200, replace=True, random_state=0).drop_duplicates())
        m, n, k, latency_ms = columns(part, "m", "n", "k", "latency_ms")
        yield matmul_samples(latency_ms / 1e3, m, n * k, arithmetic, weight_bytes, groups_of(part, "n", "k"))


def small_samples(seconds: Floats, moved_bytes: Floats, launches: int) -> Samples:
    def predict(gpu: Gpu, constants: Constants) -> Real:
        moving_s = moved_bytes / kernels.weight_bytes_per_s(gpu, constants)
        return kernels.combined_seconds(launches * constants.small_kernel_us * 1e-6, moving_s, 1.0)

    return Samples(samples.SMALL, seconds, predict, np.arange(len(seconds)))


def read_copies(source: Source) -> Iterator[Samples]:
    names = ("copied_bytes", "latency_ms")
    copied_bytes, latency_ms = columns(source.rows(positive=names), *names)
    yield small_samples(latency_ms / 1e3, 2 * copied_bytes, 1)


def attention_of(rows: pd.DataFrame) -> Attention:
    """Return the heads of each row, as arrays."""
    heads, kv_heads = columns(rows, "num_heads", "num_key_value_heads")
    size: Real = rows["head_dim"].to_numpy(float) if "head_dim" in rows else 128
    figures: list[Real] = [heads, kv_heads, 2 * size, 4 * heads * size, 4 * heads * size]
    return Attention(*figures)


def attention_samples(
    seconds: Floats,
    attention: Attention,
    decodes: Floats,
    context: Floats,
    prefill: Prefill | None,
    groups: Real,
    *,
    gpus: int = 1,
    apart: bool = False,
    stack: str | None = None,
) -> Samples:
    """Return one layer's attention over equal contexts. `apart` means a kernel for each phase."""

    chunks = prefill or Prefill()
    shape = Shape(decodes, decodes, chunks.chunks, chunks.tokens, chunks.longest)
    reads = Reads(decodes * context, decodes * context**2, chunks.keys, chunks.pairs, chunks.most_keys)

    def predict(gpu: Gpu, constants: Constants) -> Real:
        kernel = attention_kernel(gpu, load_stack(stack or MEASURED_UNDER))
        plain = replace(constants, slowdowns={}, attention_kernel=kernel)
        # Among equal contexts, none is left to run alone.
        cost = attention_cost(gpu, plain, attention, layers=1, gpus=gpus)._replace(unsplit_decodes=0)
        if apart:
            cost = cost._replace(interference=0.0, launch_s=2 * cost.launch_s)
        return attention_seconds(cost, shape, reads, prefill is not None)

    kind = samples.DECODE if prefill is None else samples.MIXED if decodes.any() else samples.PREFILL
    longest = max(context.max(), prefill.most_keys.max() if prefill else 0)
    return Samples(
        kind, seconds, predict, groups, extent=Extent(int(longest), int(decodes.max())), stack=stack
    )


def whole_prompts(count: Real, tokens: Real, cached: Real = 0) -> Prefill:
    keys, pairs = cached + tokens, tokens * (cached + (tokens + 1) / 2)
    return Prefill(count, count * tokens, tokens, count * keys, count * pairs, keys)


def read_attention(source: Source) -> Iterator[Samples]:
    heads = ("num_heads", "num_key_value_heads", "head_dim")
    rows = source.rows(positive=("batch_size", "isl", *heads, "latency_ms"))
    rows = _preferring(rows, rows["num_heads"] >= 4)
    is_decode = (rows["isl"] == 1) & (rows["step"] > 0)
    if is_decode.any():
        part = rows[is_decode]
        attention = attention_of(part)
        keys = part["batch_size"] * (part["step"] + 1)
        read_bytes = keys * attention.kv_heads * 2 * attention.kv_elements_per_head
        # A benchmark reads one layer's KV over and over, and finds it in L2. A model does not.
        cached = (read_bytes / l2_cache_bytes(source.gpu)).between(1 / 16, 2) & (part["step"] > 64)
        part = thinned(_preferring(part, ~cached))
        batch, step, latency_ms = columns(part, "batch_size", "step", "latency_ms")
        groups = groups_of(part, "num_heads", "batch_size")
        yield attention_samples(latency_ms / 1e3, attention_of(part), batch, step + 1, None, groups)
    if not is_decode.all():
        part = rows[~is_decode]
        is_usual = (part["isl"] >= 128) & (part["isl"] * part["batch_size"] <= 2 * _LARGEST_STEP)
        part = thinned(_preferring(part, is_usual))
        batch, tokens, step, latency_ms = columns(part, "batch_size", "isl", "step", "latency_ms")
        attention, prefill = attention_of(part), whole_prompts(batch, tokens, step)
        rates = 1e3 * prefill.pairs * attention.prefill_flops_per_pair / latency_ms
        source.check_peak(pd.Series(rates / (source.gpu.tflops.bf16 * 1e12), part.index), "tflops.bf16")
        groups = groups_of(part, "num_heads", "batch_size")
        yield attention_samples(latency_ms / 1e3, attention, 0 * batch, 0 * batch, prefill, groups)


def expert_samples(
    seconds: Floats,
    *,
    visits: Floats,
    touched: Floats,
    hidden: Real,
    width: Real,
    gpus: Real,
    groups: Real,
    arithmetic: Arithmetic = "bf16",
    weight_bytes: float = 2,
) -> Samples:
    """Return one layer of experts. Visits and touched experts are counted over all GPUs."""

    def predict(gpu: Gpu, constants: Constants) -> Real:
        return kernels.expert_layer_seconds(
            gpu,
            constants,
            visits,
            touched,
            hidden=hidden,
            width=width,
            gpus=gpus,
            arithmetic=arithmetic,
            weight_bytes=weight_bytes,
        )

    return Samples(samples.EXPERTS, seconds, predict, groups)


def read_experts(source: Source) -> Iterator[Samples]:
    shape = ("hidden_size", "inter_size", "topk", "num_experts")
    rows = source.rows(positive=(*shape, "num_tokens", "moe_tp_size", "moe_ep_size", "latency_ms"))
    rows = pd.DataFrame({"moe_tp_size": 1, "moe_ep_size": 1, "distribution": "balanced"} | dict(rows.items()))
    rows["visits"] = rows["num_tokens"] * rows["topk"]
    # The experts that a row touched are known if its routing is balanced, or it is large enough for all.
    even = (rows["distribution"] == "balanced") & (rows["visits"] >= rows["moe_ep_size"] * 2 - 1)
    full = (rows["visits"] >= 16 * rows["num_experts"]) & (rows["moe_ep_size"] == 1)
    single = (rows["num_tokens"] == 1) & (rows["moe_ep_size"] == 1)
    rows = _preferring(rows, even if even.any() else full | single)
    rows = _preferring(rows, rows["num_tokens"] <= _LARGEST_STEP)
    for arithmetic, weight_bytes, part in _by_format(source, rows, "moe_dtype"):
        part = thinned(part)
        visits, count, hidden, width, latency_ms = columns(
            part, "visits", "num_experts", "hidden_size", "inter_size", "latency_ms"
        )
        yield expert_samples(
            latency_ms / 1e3,
            visits=visits,
            touched=np.minimum(visits, count),
            hidden=hidden,
            width=width,
            gpus=(part["moe_tp_size"] * part["moe_ep_size"]).to_numpy(float),
            groups=groups_of(part, *shape),
            arithmetic=arithmetic,
            weight_bytes=weight_bytes,
        )


def read_all_reduces(source: Source) -> Iterator[Samples]:
    rows = source.rows(positive=("num_gpus", "message_size", "latency_ms"))
    if source.gpu.link is None or not (rows["num_gpus"] > 1).any():
        source.note("it is left out: an all-reduce needs a `link` in the profile, and two GPUs or more.")
        return
    rows = rows[rows["num_gpus"] > 1]
    if "backend" in rows:
        rows = _preferring(rows, ~rows["backend"].str.contains("eager"))
    rows = _preferring(rows, rows["message_size"].between(2**11, 2**27))  # from one token to a large step
    gpus, elements, latency_ms = columns(rows, "num_gpus", "message_size", "latency_ms")

    def predict(gpu: Gpu, constants: Constants) -> Real:
        latency_s, byte_s = all_reduce_rates(gpu, constants, gpus)
        return latency_s + 2 * elements * byte_s

    yield Samples(samples.ALL_REDUCE, latency_ms / 1e3, predict, groups_of(rows, "message_size"))
