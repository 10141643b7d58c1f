"""The cell that trains the constrained network, on noisy XOR or on a user's table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.study import Context, Result
from hwbed.methods.mmfld.names import CONTROL
from hwbed.methods.mmfld.network import TwoLayerNetwork
from hwbed.methods.mmfld.study.runs import Runs
from hwbed.methods.mmfld.study.settings import Network


def _examples(plan: Network, context: Context) -> tuple[Floats, NDArray[Any]]:
    if plan.data is None or plan.label is None:
        corners = np.resize([[1, 1], [1, -1], [-1, -1], [-1, 1]], (plan.rows, 2))
        return corners + plan.noise * context.rng("xor").standard_normal(corners.shape), corners.prod(1)
    labels = plan.data.labels(plan.label)
    columns = plan.features or [name for name in plan.data.columns if name != plan.label]
    return plan.data.features(columns).to_numpy(), labels


def prepared(plan: Network, context: Context) -> tuple[TwoLayerNetwork, Floats, NDArray[Any]]:
    """Return the network on the training rows, and the held-out features and labels."""
    features, labels = _examples(plan, context)
    TwoLayerNetwork(features, labels)  # A fault of the whole table is named before any of the split.
    rng, held = context.rng("split"), np.zeros(len(labels), dtype=bool)
    for name in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == name))
        held[rows[: int(plan.held_out * len(rows))]] = True
    if not held.any():
        raise InputError(f"{len(labels)} rows leave none to test on. Give more, or raise `held_out`.")
    return TwoLayerNetwork(features[~held], labels[~held], scale=plan.scale), features[held], labels[held]


@dataclass(frozen=True)
class Trained:
    plan: Network
    scheme: str

    def run(self, context: Context) -> Result:
        plan, scheme, steps, stream = self.plan, self.scheme, self.plan.steps, ""
        if scheme == CONTROL:  # On the same random numbers it would only be the start of the longer run.
            scheme, steps, stream = "stable", 3 * steps // 4, CONTROL
        runs = Runs(context, len(plan.step_sizes), plan.temperature, scheme)
        network, features, labels = prepared(plan, context)
        truth = labels[:, None] == network.classes
        rows, curves = [], []
        for step_size in plan.step_sizes:
            run = runs.run(network, network.domain, plan.neurons, step_size, steps, traced=30, stream=stream)
            chances = network.predict_proba(run.particles, features)
            rows.append(
                {
                    "step_size": step_size,
                    "mean_loss": run.trace["value"].mean(),
                    "last_loss": run.trace["value"].iloc[-1],
                    "held_out_loss": -np.log(chances[truth].clip(1e-300)).mean(),
                    "held_out_accuracy": (network.classes[chances.argmax(1)] == labels).mean(),
                    "commonest_class": truth.mean(0).max(),
                    "on_boundary": run.trace["on_boundary"].iloc[-1],
                }
            )
            curves.append(run.trace[["step", "value"]].assign(step_size=step_size))
        losses = pd.concat(curves, ignore_index=True)
        return runs.result({}, network_runs=pd.DataFrame(rows), network_losses=losses)
