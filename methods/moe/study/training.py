"""Trains a sparse MoE at each K, under each budget, for one seed and learning rate. This imports torch."""

import math
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from hwbed.core.arrays import Floats
from hwbed.core.study import Context
from hwbed.methods.moe.study.settings import Training
from hwbed.methods.moe.study.tasks import Clusters, Language, Task
from hwbed.methods.shared.threads import torch_threads
from hwbed.methods.shared.torch_setup import initialised_from

_PROBES = 14  # spaced evenly in log T, since the first steps hold most of the mean
_DIVERGED = 10  # times the untrained model's loss


def _time_average(values: Floats, steps: Floats) -> float:
    """Average by trapezoids over rising `steps`. The first value holds from step 0."""
    areas = np.diff(steps, prepend=0) * (values + np.r_[values[0], values[:-1]]) / 2
    return float(areas.sum() / steps[-1] if steps[-1] else values[-1])


def _objective(task: Task, model: nn.Module, batch: Tensor, balance: float) -> Tensor:
    loss, layers = task.loss(model, batch)
    return loss + balance / len(layers) * sum(layer.balance_loss for layer in layers)


def _squared_gradient(task: Task, model: nn.Module, balance: float) -> float:
    model.zero_grad()
    for batch in task.probe:
        torch.autograd.backward(_objective(task, model, batch, balance) / len(task.probe))
    return sum(float(each.grad.square().sum()) for each in model.parameters() if each.grad is not None)


@torch.no_grad()
def _validate(task: Task, model: nn.Module) -> tuple[float, float]:
    """Return the loss, and the busiest expert's load over the mean."""
    losses, layers = zip(*(task.loss(model, batch) for batch in task.validation), strict=True)
    visits = torch.stack([torch.stack([layer.visits for layer in each]) for each in layers]).sum(0).float()
    return float(torch.stack(losses).mean()), float(visits.max() / visits.mean())


def train(
    task: Task, settings: Training, k: int, steps: int, rate: float, seed: int, device: str
) -> dict[str, float]:
    """Train at the constant rate `rate`/√`steps`. A seed gives every K the same weights and batches."""
    with initialised_from(seed):
        model = task.model(k).to(device)
    kind = torch.optim.Adam if settings.optimiser == "adam" else torch.optim.SGD
    optimiser = kind(model.parameters(), lr=rate / math.sqrt(steps))
    drawn = np.random.default_rng(seed).integers(task.examples, size=(steps, settings.batch))
    batches = torch.tensor(drawn, device=device)
    probed = np.unique(np.geomspace(1, steps + 1, _PROBES).round().astype(int) - 1)
    untrained, _ = _validate(task, model)
    squares, seconds = [_squared_gradient(task, model, settings.balance)], []
    for stretch in torch.split(batches, np.diff(probed).tolist()):
        started = time.perf_counter()
        for batch in stretch:
            optimiser.zero_grad()
            torch.autograd.backward(_objective(task, model, batch, settings.balance))
            optimiser.step()
        if batches.is_cuda:
            torch.cuda.synchronize()
        seconds += [(time.perf_counter() - started) / len(stretch)] * len(stretch)
        squares.append(_squared_gradient(task, model, settings.balance))
        if not math.isfinite(squares[-1]):
            break
    loss, load = _validate(task, model)
    measured = {"step_ms": 1e3 * float(np.median(seconds)), "busiest_load": load}
    if not (loss < _DIVERGED * untrained and math.isfinite(squares[-1])):
        return {"loss": math.inf, "gradient": math.inf} | measured
    return {"loss": loss, "gradient": _time_average(np.array(squares), probed.astype(float))} | measured


def train_all(settings: Training, rate: float, seed: int, context: Context) -> pd.DataFrame:
    """Return a row for each budget and K. The largest K takes `steps` under every budget."""
    rng, device, top = context.rng(f"training {seed}"), context.device, max(settings.ks)
    start, toy = int(rng.integers(2**31)), settings.task == "clusters"
    task: Task = (
        Clusters(settings, rng, device) if toy else Language(settings, settings.corpus(), rng, device)
    )
    done: dict[tuple[int, int], dict[str, float]] = {}
    costs: dict[str, Callable[[int], float]] = {
        "steps": lambda k: 1,
        "flops": lambda k: settings.fixed_cost + k,
        "time": lambda k: done[k, settings.steps]["step_ms"],
    }
    rows = []
    with torch_threads(1 if toy else torch.get_num_threads()):  # Threads only slow products this small.
        for budget in ("steps", *settings.budgets):
            for k in sorted(settings.ks):
                steps = max(round(settings.steps * costs[budget](top) / costs[budget](k)), 1)
                if (k, steps) not in done:
                    done[k, steps] = train(task, settings, k, steps, rate, start, device)
                rows.append({"budget": budget, "k": k, "steps": steps} | done[k, steps])
                context.progress(len(rows) / (len(settings.ks) * (1 + len(settings.budgets))))
    return pd.DataFrame(rows)
