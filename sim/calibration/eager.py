"""Measures what plain torch reaches on this machine: the `eager` part of a profile."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from scipy.optimize import nnls
from torch import nn

from hwbed.core.hardware.gpu import Eager
from hwbed.sim.torch_step.record import record_operations

Step = Callable[[], object]
_SHAPES = {  # weights, rows, and elements of an activation
    "cpu": (((768, 768), (2048, 768), (768, 2048)), (1, 8, 32, 128, 512), (2**15, 2**18, 2**21)),
    "cuda": (((4096, 4096), (12288, 4096), (4096, 12288)), (1, 32, 512, 4096), (2**25, 2**26)),
}
_PAST_CACHE_BYTES = {"cpu": 2**26, "cuda": 2**29}


def median_seconds(steps: Sequence[Step], device: str, rounds: int) -> list[float]:
    """Time steps by turns, so that a change in the machine's speed touches all alike."""
    times: list[list[float]] = [[] for _ in steps]
    for _, (index, step) in itertools.product(range(rounds), enumerate(steps)):
        if device == "cuda":
            torch.cuda.synchronize()
        before = time.perf_counter()
        step()
        if device == "cuda":
            torch.cuda.synchronize()
        times[index].append(time.perf_counter() - before)
    return [statistics.median(each) for each in times]


def _counts(step: Step) -> tuple[int, float, float]:
    operations = record_operations(step, as_cuda=False)
    return len(operations), operations["flops"].sum(), operations["bytes"].sum()


def _tiny_layers(device: str) -> Step:
    """Layers so small that their time is all Python's and torch's."""
    layers = [nn.TransformerEncoderLayer(8, 2, 16, dropout=0, device=device) for _ in range(8)]
    return partial(nn.Sequential(*layers), torch.ones(4, 2, 8, device=device))


def _elementwise(x: torch.Tensor, y: torch.Tensor) -> None:
    """A mix of the small kernels in a model's layer."""
    summed = nn.functional.layer_norm(x + y, x.shape[-1:])
    torch.cat([nn.functional.silu(summed) * y, summed.softmax(-1)], dim=-1).pow(2).mean(-1)


def _products(rows: torch.Tensor, weights: Sequence[torch.Tensor]) -> None:
    for weight in weights:
        nn.functional.linear(rows, weight)


def measure_eager(device: str, rounds: int) -> Eager:
    """Fit each rate to the times of steps that test it, less the host's share on a CPU."""
    shapes, row_counts, sizes = _SHAPES[device]
    with torch.random.fork_rng(), torch.no_grad():
        random = partial(torch.randn, device=device)
        products = []
        for outputs, inputs in shapes:
            weight, count = random(outputs, inputs), _PAST_CACHE_BYTES[device] // (12 * outputs * inputs) + 1
            weights = [weight.clone() for _ in range(count)]
            products += [partial(_products, random(rows, inputs), weights) for rows in row_counts]
        small = [partial(_elementwise, random(size // 512, 512), random(size // 512, 512)) for size in sizes]
        square = random(shapes[0], dtype=torch.float64)
        # Alternate the weights, so that no call finds them in a cache from the call before.
        products = [step for start in range(len(row_counts)) for step in products[start :: len(row_counts)]]
        steps: list[Step] = [_tiny_layers(device), partial(torch.mm, square, square), *products, *small]
        operations, flops, moved = np.array([_counts(step) for step in steps]).T
        seconds = np.array(median_seconds(steps, device, rounds))
    operation_s = seconds[0] / operations[0]
    if device == "cpu":
        seconds = np.maximum(seconds - operations * operation_s, seconds / 2)
    ours = slice(2, 2 + len(products))
    # Each rate alone is at least the best seen, which also keeps a noisy fit from giving infinity.
    work = np.stack([flops[ours], moved[ours]], axis=1) / seconds[ours, None]
    shares = np.maximum(nnls(work / work.max(0), np.ones(len(work)))[0], 0.25)
    flops_per_s, bytes_per_s = work.max(0) / shares
    figures = {
        "operation_us": operation_s * 1e6,
        "fp32_tflops": flops_per_s / 1e12,
        "fp64_tflops": flops[1] / seconds[1] / 1e12,
        "product_gb_s": bytes_per_s / 1e9,
        "elementwise_gb_s": statistics.geometric_mean((moved / seconds)[ours.stop :]) / 1e9,
    }
    return Eager(**{name: float(f"{value:.3g}") for name, value in figures.items()})
