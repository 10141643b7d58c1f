"""Times copies, matrix products and attention through torch, as tables that calibration reads."""

import itertools
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from hwbed.core.hardware.architecture import architecture_of
from hwbed.core.hardware.calibration import FLASH_2, SEPARATE
from hwbed.core.hardware.gpu import BYTES_PER_SOLD_GB, Gpu, Tflops
from hwbed.core.study import unwatched
from hwbed.sim.calibration.eager import measure_eager, median_seconds
from hwbed.sim.calibration.kernel_tables import attention_of, whole_prompts
from hwbed.sim.stacks.stack import DEFAULT_STACK, load_stack

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128  # as in Llama-3.1-8B and Qwen3-8B
_PAGE = 256  # the smallest that FlashAttention 2 takes through torch
_STAND_IN = "a stand-in for one that hwbed does not know"
_HEADROOM = 1.15  # of the stand-in datasheet over the best measured rates

Calls = list[Callable[[], object]]
"""The same work on different buffers, so that no call finds its input in a cache."""


class Sizes(NamedTuple):
    copied_bytes: tuple[int, ...]
    weights: tuple[tuple[int, int], ...]
    tokens: tuple[int, ...]
    decodes: tuple[int, ...]
    contexts: tuple[int, ...]
    chunks: tuple[int, ...]
    past_cache_bytes: int
    rounds: int


SIZES = {
    "quick": Sizes(
        (2**10, 2**16, 2**23),
        ((1024, 1024), (2048, 1024), (1024, 2048)),
        (1, 16, 128),
        (1, 4),
        (64, 256),
        (32, 128),
        2**25,
        2,
    ),
    "cpu": Sizes(
        tuple(4**power for power in range(5, 14)),
        ((1024, 1024), (4096, 1024), (1024, 4096), (4096, 4096)),
        (1, 4, 16, 64, 256, 1024),
        (1, 8, 32),
        (64, 256, 1024),
        (64, 256, 1024),
        2**28,
        3,
    ),
    "cuda": Sizes(
        tuple(4**power for power in range(5, 15)),
        ((1024, 4096), (4096, 4096), (6144, 4096), (4096, 12288), (24576, 4096), (2048, 2048)),
        tuple(2**power for power in range(14)),
        (1, 8, 32, 128, 256),
        (32, 256, 1024, 4096),
        (128, 512, 2048, 8192),
        2**29,
        5,
    ),
}


@dataclass(frozen=True)
class Measured:
    gpu: Gpu
    """A stand-in for the datasheet, from the device's own figures and its best rates."""
    tables: dict[str, pd.DataFrame]
    notes: list[str]


class _Bench:
    def __init__(self, device: str, sizes: Sizes, gpu: Gpu) -> None:
        self.device, self.sizes, self.notes = device, sizes, list[str]()
        # Only where vLLM runs FlashAttention 2 does torch have the kernel that serves its mixed batches.
        self.fused = load_stack(DEFAULT_STACK).attention_kernel(gpu) == FLASH_2

    def tensor(self, *shape: int) -> torch.Tensor:
        """Random values, since zeros draw less power and so run faster."""
        values = torch.empty(shape, dtype=torch.bfloat16, device=self.device).view(-1)
        block = torch.randn(min(len(values), 2**18), device=self.device)
        for start in range(0, len(values), len(block)):
            values[start : start + len(block)] = block[: len(values) - start]
        return values.view(shape)

    def rotated(self, make: Callable[[], Callable[[], object]], size_bytes: int) -> Calls:
        return [make() for _ in range(min(max(self.sizes.past_cache_bytes // size_bytes, 1), 64))]

    def seconds(self, calls: Calls) -> float:
        """Return the median time of a call. A CUDA graph keeps Python's launches out of it."""
        calls[0]()
        if self.device == "cpu":
            cycle, times, started = itertools.cycle(calls[::-1]), list[float](), time.perf_counter()
            while len(times) < self.sizes.rounds or time.perf_counter() - started < 0.01 * self.sizes.rounds:
                call, before = next(cycle), time.perf_counter()
                call()
                times.append(time.perf_counter() - before)
            return statistics.median(times)
        graph, repeated = torch.cuda.CUDAGraph(), calls * -(-16 // len(calls))
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            for call in repeated:
                call()
        graph.replay()  # The first replay uploads the graph.
        return median_seconds([graph.replay], self.device, self.sizes.rounds)[0] / len(repeated)

    def copy(self, size: int) -> dict[str, Any]:
        calls = self.rotated(lambda: partial(self.tensor(size // 2).copy_, self.tensor(size // 2)), 2 * size)
        return {"copied_bytes": size, "latency_ms": 1e3 * self.seconds(calls)}

    def product(self, m: int, n: int, k: int) -> dict[str, Any]:
        activations = self.tensor(m, k)
        calls = self.rotated(lambda: partial(linear, activations, self.tensor(n, k)), 2 * n * k)
        return {"m": m, "n": n, "k": k, "gemm_dtype": "bfloat16", "latency_ms": 1e3 * self.seconds(calls)}

    def attention(self, chunk: int, decodes: int, context: int) -> dict[str, Any]:
        size_bytes, seconds = 4 * KV_HEADS * HEAD_DIM * (chunk + decodes * context), None
        fused, apart = (partial(make, chunk, decodes, context) for make in (self._fused, self._apart))
        if self.fused and chunk and decodes:
            try:
                seconds = self.seconds(self.rotated(fused, size_bytes))
            except torch.OutOfMemoryError:
                raise
            except (ImportError, TypeError, RuntimeError) as error:
                self.fused = False
                self.notes.append(
                    f"This torch has no paged FlashAttention ({str(error).splitlines()[0]}), so mixed "
                    "batches ran as two kernels."
                )
        row = {"prefill_chunk": chunk, "kv_prefill": 0, "n_decode": decodes, "kv_decode": context}
        row |= {"num_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM}
        kernel = SEPARATE if seconds is None else FLASH_2
        seconds = seconds or self.seconds(self.rotated(apart, size_bytes))
        return {**row, "kernel": kernel, "time_us": 1e6 * seconds}

    def _apart(self, chunk: int, decodes: int, context: int) -> Callable[[], object]:
        kernels = []
        if chunk:
            q, k, v = (self.tensor(1, heads, chunk, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
            kernels.append(partial(scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True))
        if decodes:  # A KV head's query heads go in as rows, so that its cache is read once.
            lengths = (HEADS // KV_HEADS, context, context)
            q, k, v = (self.tensor(decodes, KV_HEADS, rows, HEAD_DIM) for rows in lengths)
            kernels.append(partial(scaled_dot_product_attention, q, k, v))
        return lambda: [kernel() for kernel in kernels]

    def _fused(self, chunk: int, decodes: int, context: int) -> Callable[[], object]:
        from torch.nn.attention.varlen import varlen_attn

        def counts(values: Any) -> torch.Tensor:
            return torch.tensor(list(values), dtype=torch.int32, device=self.device)

        lengths = [context] * decodes + [chunk]
        starts = [0, *itertools.accumulate(-(-length // _PAGE) for length in lengths)]
        width = -(-max(lengths) // _PAGE)
        table = [[min(start + page, starts[-1] - 1) for page in range(width)] for start in starts[:-1]]
        return partial(
            varlen_attn,
            self.tensor(decodes + chunk, HEADS, HEAD_DIM),
            self.tensor(starts[-1], _PAGE, KV_HEADS, HEAD_DIM),
            self.tensor(starts[-1], _PAGE, KV_HEADS, HEAD_DIM),
            counts([*range(decodes + 1), decodes + chunk]),
            counts([0, *itertools.accumulate(lengths)]),
            chunk,
            max(lengths),
            window_size=(-1, 0),
            enable_gqa=True,
            seqused_k=counts(lengths),
            block_table=counts(table),
        )

    def jobs(self) -> Iterator[tuple[str, "partial[dict[str, Any]]"]]:
        sizes = self.sizes
        yield from (("copy", partial(self.copy, size)) for size in sizes.copied_bytes)
        yield from (("gemm", partial(self.product, m, n, k)) for n, k in sizes.weights for m in sizes.tokens)
        batches = list(itertools.product(sizes.decodes, sizes.contexts))
        shapes = [(chunk, 0, 0) for chunk in sizes.chunks] + [(0, *batch) for batch in batches]
        shapes += [(chunk, *batch) for chunk in sizes.chunks[::2] for batch in batches]
        yield from (("attention", partial(self.attention, *shape)) for shape in shapes)


def _architecture(capability: float) -> tuple[str, str | float, str]:
    """Return a profile's key, its value and its source. On ROCm an MI250 reports 9.0, as an H100 does."""
    known, vendor = architecture_of(capability), "amd" if torch.version.hip else "nvidia"
    if known is None or known.vendor != vendor:
        return "architecture", "cdna3" if vendor == "amd" else "blackwell", _STAND_IN
    if vendor == "amd":
        return "architecture", known.name, "the driver"
    return "compute_capability", capability, "the driver"


def _identity(device: str) -> Gpu:
    figures: dict[str, Any] = {"name": f"cpu-{platform.machine()}", "memory_gb": 16, "compute_capability": 0}
    sources = {"memory_gb": "a placeholder; set it to this machine's"}
    if device == "cuda":
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        figures = {
            "name": card.name.removeprefix("NVIDIA ").lower().replace(" ", "-"),
            "memory_gb": round(card.total_memory / BYTES_PER_SOLD_GB, 1),
            "driver_memory_mib": card.total_memory // 2**20,
            "l2_cache_mb": card.L2_cache_size / 2**20,
        }
        sources = dict.fromkeys(["memory_gb", "driver_memory_mib", "l2_cache_mb"], "the driver")
        key, value, source = _architecture(card.major + card.minor / 10)
        figures[key], sources[key] = value, source
    sources |= dict.fromkeys(
        ["memory_bandwidth_gb_s", "tflops"],
        f"{_HEADROOM} times the best rate that `hwbed measure` saw with torch {torch.__version__}",
    )
    sources["eager"] = f"measured by `hwbed measure` with {torch.get_num_threads()} threads"
    return Gpu(**figures, format_version=2, memory_bandwidth_gb_s=1, tflops=Tflops(bf16=1), sources=sources)


def measure(device: str, *, quick: bool = False, progress: Callable[[float], None] = unwatched) -> Measured:
    """Time BF16 kernels on "cpu" or "cuda". A shape that does not fit in memory is left out, with a note."""
    gpu = _identity(device)
    bench = _Bench(device, SIZES["quick" if quick else device], gpu)
    if gpu.sources.get("architecture") == _STAND_IN:
        bench.notes.append(f"hwbed does not know this GPU's architecture, and takes it for {gpu.arch.title}.")
    jobs, rows = list(bench.jobs()), dict[str, list[dict[str, Any]]]()
    with torch.inference_mode():
        for done, (table, job) in enumerate(jobs, start=1):
            try:
                rows.setdefault(table, []).append(job())
            except torch.OutOfMemoryError:
                bench.notes.append(f"The {table} shape {job.args} did not fit in memory, and is left out.")
            progress(done / len(jobs))
    tables = {name: pd.DataFrame(found) for name, found in rows.items()}
    figures = _peak_rates(tables) | {"eager": measure_eager(device, bench.sizes.rounds + 1)}
    return Measured(gpu.model_copy(update=figures), tables, bench.notes)


def _peak_rates(tables: dict[str, pd.DataFrame]) -> dict[str, Any]:
    gemm, largest_copy, attention = tables["gemm"], tables["copy"].iloc[-1], tables["attention"]
    weights_per_s = gemm["n"] * gemm["k"] / gemm["latency_ms"] * 1e3
    copy_bytes_per_s = 2e3 * largest_copy["copied_bytes"] / largest_copy["latency_ms"]
    bytes_per_s = max(2 * weights_per_s.max(), copy_bytes_per_s)
    # On some CPUs, torch's BF16 attention outruns its matrix products.
    pairs = whole_prompts(1, attention["prefill_chunk"]).pairs
    attention_flops = pairs * attention_of(attention).prefill_flops_per_pair
    attention_per_s = 1e6 * attention_flops / attention["time_us"]
    flops_per_s = max((2 * gemm["m"] * weights_per_s).max(), attention_per_s.max())
    return {
        "memory_bandwidth_gb_s": float(f"{_HEADROOM * bytes_per_s / 1e9:.3g}"),
        "tflops": Tflops(bf16=max(float(f"{_HEADROOM * flops_per_s / 1e12:.3g}"), 1e-3)),
    }
