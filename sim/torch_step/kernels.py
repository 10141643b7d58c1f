"""The time of each recorded kernel on a GPU."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed.core.hardware.calibration import SEPARATE
from hwbed.core.hardware.gpu import Gpu
from hwbed.sim.cost import constants as serving
from hwbed.sim.cost.kernels import combined_seconds, matmul_rates, weight_bytes_per_s
from hwbed.sim.torch_step.constants import PASSES, TENSOR_CORE_SHARES, Constants

Floats = NDArray[np.float64]

_FLOPS_PER_CYCLE = {"ampere": 2048, "hopper": 4096, "blackwell": 8192, "cdna3": 2048, "cdna4": 4096}
"""Of one multiprocessor, in BF16. Other architectures do 1,024, and a GeForce half of that."""
_CLOCK_HZ = 1.8e9
_GEFORCE_FLOPS_PER_BYTE = 180
"""A GeForce sums in float32 at half its rate, which leaves it far less arithmetic for each byte of bandwidth
than the same chip has in other cards: 76 to 164 FLOPs, against 200 to 420."""
_HOST_LINK_BYTES_PER_S = 12e9  # PCIe 4, from memory that is not pinned
_TENSORS_PER_LAUNCH = 48
_FLOAT32_ATTENTION_PRODUCTS = 3  # The memory-efficient kernel builds float32 from three TF32 products.


class Device(NamedTuple):
    """A profile, with what follows from it."""

    gpu: Gpu
    calibrated: serving.Constants
    kind: str
    """hbm, gddr or geforce."""

    @classmethod
    def of(cls, gpu: Gpu) -> Self:
        calibrated = serving.sustained(serving.plain_constants(gpu, SEPARATE))
        halved = gpu.tflops.bf16 * 1e3 / gpu.memory_bandwidth_gb_s < _GEFORCE_FLOPS_PER_BYTE
        is_geforce = halved and gpu.arch.name in ("ampere-rtx", "ada", "blackwell-rtx")
        return cls(gpu, calibrated, "hbm" if gpu.arch.hbm else "geforce" if is_geforce else "gddr")

    @property
    def is_cpu(self) -> bool:
        return self.gpu.arch.vendor == "cpu"

    @property
    def cycles_per_s(self) -> float:
        """Summed over the multiprocessors."""
        per_cycle = _FLOPS_PER_CYCLE.get(self.gpu.arch.name, 512 if self.kind == "geforce" else 1024)
        return self.gpu.tflops.bf16 * 1e12 / per_cycle

    def flops_per_s(self, dtype: str, constants: Constants) -> float:
        """Return the rate of a large product."""
        gpu, own = self.gpu, self.gpu.eager
        half = matmul_rates(gpu, self.calibrated, "bf16")[0]
        if self.kind == "geforce" and gpu.calibration.matmul_efficiency is None:
            half = gpu.tflops.bf16 * 1e12 * constants["products.geforce"]
        elif self.kind != "geforce" and not self.is_cpu:
            half *= constants[f"products.{self.kind}"]
        plain = half * (2 if self.kind == "geforce" else 1)
        if dtype in ("float64", "complex128"):
            return own.fp64_tflops * 1e12 if own.fp64_tflops else plain / gpu.arch.bf16_over_fp64
        if dtype == "tfloat32" and gpu.arch.name not in ("cpu", "turing"):
            return half / 2
        if dtype in ("float32", "tfloat32", "complex64"):
            return own.fp32_tflops * 1e12 if own.fp32_tflops else plain / gpu.arch.bf16_over_fp32
        if dtype.startswith(("float8", "int8")):
            return matmul_rates(gpu, self.calibrated, "int8" if dtype == "int8" else "fp8")[0]
        return half


@dataclass(frozen=True)
class Kernels:
    """The kernels of a step, as arrays."""

    kinds: list[tuple[str, str]]
    """Each pair of a family and a dtype that occurs."""
    kind: NDArray[Any]
    flops: Floats
    tile_flops: Floats
    tiles: Floats
    elements: Floats
    bytes: Floats
    scratch_bytes: Floats
    reuse_share: Floats
    reuse_distance_bytes: Floats
    launches: Floats

    @classmethod
    def of(cls, rows: pd.DataFrame, *, bf16: bool, compiled: bool) -> Self:
        def column(name: str) -> Floats:
            values: Floats = np.nan_to_num(rows[name].to_numpy(float))
            return values

        moved, family, dtype = column("bytes"), rows["family"], rows["dtype"]
        kept = 1 - column("float32_bytes") / np.maximum(2 * moved, 1) if bf16 else np.ones(len(rows))
        reuse_share, scratch = column("reuse_bytes") / np.maximum(moved, 1), column("scratch_bytes")
        launches, elements = np.ceil(column("tensors") / _TENSORS_PER_LAUNCH), column("elements")
        if bf16:
            dtype = dtype.replace(["float32", "tfloat32"], "bfloat16")
        if compiled:  # It also lays images out with their channels last.
            group = column("fused_group")
            fused = group > 0
            launches = np.where(fused, np.diff(np.maximum.accumulate(group), prepend=0) > 0, launches)
            elements = np.where(fused, elements * launches, elements)
            moved, scratch = column("fused_bytes"), np.where(family.str.contains("convolution"), 0, scratch)
            family = family.mask(fused, "fused").str.replace(
                r"^depthwise(_backward)?$", r"depthwise_channels_last\1", regex=True
            )
        (family_codes, families), (dtype_codes, dtypes) = family.factorize(), dtype.factorize()
        pairs, kind = np.unique(family_codes * len(dtypes) + dtype_codes, return_inverse=True)
        return cls(
            [(families[pair // len(dtypes)], dtypes[pair % len(dtypes)]) for pair in pairs],
            kind,
            column("flops"),
            # A profile's rate was calibrated on products' own FLOPs, so it allows for their tiles.
            np.where(family == "product", column("flops"), column("tile_flops")),
            column("tiles"),
            elements,
            moved * kept,
            scratch,
            reuse_share,
            column("reuse_distance_bytes") * kept,
            launches,
        )


class Times(NamedTuple):
    """For each kernel."""

    work_s: Floats
    fixed_s: Floats
    by_compute: NDArray[np.bool_]


class _Rates(NamedTuple):
    flop_s: float
    element_s: float
    byte_s: float
    scratch_byte_s: float
    fixed_s: float
    overlap: float


_TRAFFIC_FAMILY = re.compile("|".join(sorted(PASSES, key=len, reverse=True)))


def _rates(family: str, dtype: str, device: Device, constants: Constants) -> _Rates:
    gpu, calibrated = device.gpu, device.calibrated
    if family == "transfer":
        return _Rates(0, 0, 0.5 / _HOST_LINK_BYTES_PER_S, 0, calibrated.small_kernel_us * 1e-6, 1)
    traffic = _TRAFFIC_FAMILY.findall(family)[0]
    passes = constants[f"passes.{traffic}"]
    copy_bytes_per_s = gpu.memory_bandwidth_gb_s * 1e9 * constants[f"bandwidth.{device.kind}"]
    if family not in TENSOR_CORE_SHARES:
        own = gpu.eager.elementwise_gb_s
        element_s = constants[f"cycles.{family}"] / device.cycles_per_s
        byte_s = 1 / (own * 1e9) if own else max(passes / copy_bytes_per_s, 1e-9 / gpu.memory_bandwidth_gb_s)
        return _Rates(0, element_s, byte_s, 0, calibrated.small_kernel_us * 1e-6, 1)
    share = constants[f"share.{family}"]
    if traffic == "attention":
        share *= constants["share.attention_on_hopper"] if gpu.arch.hbm and gpu.arch.name != "ampere" else 1
        if dtype == "float32":
            dtype, share = "tfloat32", share / _FLOAT32_ATTENTION_PRODUCTS
    own = gpu.eager.product_gb_s
    return _Rates(
        1 / (share * device.flops_per_s(dtype, constants)),
        0,
        passes / (own * 1e9 if own else weight_bytes_per_s(gpu, calibrated)),
        constants["passes.transposes_1x1" if "1x1" in family else "passes.transposes"] / copy_bytes_per_s,
        calibrated.matmul_launch_us * 1e-6,
        calibrated.matmul_overlap if traffic == "product" else 1,
    )


def _times_on_a_cpu(kernels: Kernels, device: Device, constants: Constants) -> Times:
    """Nothing overlaps, and nothing is launched."""
    own, usual = device.gpu.eager, weight_bytes_per_s(device.gpu, device.calibrated)
    product, other = (gb_s * 1e9 if gb_s else usual for gb_s in (own.product_gb_s, own.elementwise_gb_s))
    rates = np.array([device.flops_per_s(dtype, constants) for _, dtype in kernels.kinds])
    arithmetic_s = kernels.flops / rates[kernels.kind]
    traffic_s = kernels.bytes / np.where(kernels.flops > 0, product, other)
    return Times(arithmetic_s + traffic_s, 0 * traffic_s, arithmetic_s > traffic_s)


def kernel_times(kernels: Kernels, device: Device, constants: Constants) -> Times:
    if device.is_cpu:
        return _times_on_a_cpu(kernels, device, constants)
    table = np.array([_rates(*kind, device, constants) for kind in kernels.kinds]).reshape(
        -1, len(_Rates._fields)
    )
    flop_s, element_s, byte_s, scratch_s, fixed_s, overlap = table.T[:, kernels.kind]
    multiprocessors = device.cycles_per_s / _CLOCK_HZ
    idle = np.where(kernels.tiles > 0, np.maximum(multiprocessors / np.maximum(kernels.tiles, 1), 1), 1)
    arithmetic_s = kernels.tile_flops * flop_s * idle + kernels.elements * element_s
    # All is found in the cache up to its usable size, and nothing from twice that.
    usable = constants["cache.usable_share"] * serving.l2_cache_bytes(device.gpu)
    cached = kernels.reuse_share * np.clip(2 - kernels.reuse_distance_bytes / usable, 0, 1)
    cache_byte_s = np.minimum(1 / (constants["cache.bytes_per_cycle"] * device.cycles_per_s), byte_s)
    traffic_s = kernels.bytes * (byte_s + cached * (cache_byte_s - byte_s))
    transposes_s = kernels.scratch_bytes * scratch_s * (1 + cached * (cache_byte_s / byte_s - 1))
    work_s = combined_seconds(arithmetic_s, traffic_s, overlap) + transposes_s
    return Times(work_s, fixed_s * kernels.launches, kernels.tile_flops * flop_s * idle > traffic_s)
