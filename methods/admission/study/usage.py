"""What one request takes of a busy server: GPU seconds and KV byte-seconds, from the step cost.

A request is charged its share of full steps: its prompt in steps of the whole token budget, and each
output token in a full batch at its own mean context. One factor then makes the mean charge agree with
the event simulator at saturation, and that is where MB and EB differ.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hwbed.methods.admission.saddle import Reals
from hwbed.sim import Deployment, Traffic
from hwbed.sim.cost.pages import pages_held
from hwbed.sim.cost.probe import kv_tokens, probe_step
from hwbed.sim.engine.policy import Policy
from hwbed.sim.results.load import saturated_rate

_KNOTS = 40


class Usage:
    def __init__(self, deployment: Deployment, policy: Policy, traffic: Traffic) -> None:
        """`traffic` is typical, and the deployment can serve all of it."""
        cost, limits, placement = deployment.cost, deployment.limits, deployment.placement
        inputs, outputs = traffic.input_tokens, traffic.output_tokens
        context = float(np.average(inputs + outputs / 2, weights=outputs))
        batch = max(int(min(limits.max_num_seqs, kv_tokens(limits.memory, context) / context)), 1)
        self._lengths = lengths = np.unique(np.geomspace(1, deployment.max_model_len, _KNOTS).round())
        steps = np.maximum(lengths, limits.max_num_batched_tokens)
        self._prefill_s = [
            probe_step(cost, 0, 0, step, n) / step for n, step in zip(lengths, steps, strict=True)
        ]
        in_step, tokens = max(batch // limits.stages, 1), 1 + sum(limits.speculation.rates)
        self._decode_s = [probe_step(cost, in_step, n, 0, 0) / in_step / tokens for n in lengths]
        page_bytes = deployment.page_bytes * placement.tensor  # on all of a rank's GPUs
        self._held_bytes = [page_bytes * pages_held(limits.memory, int(n) - 1, int(n)) for n in lengths]
        mean_s = 1 / saturated_rate(deployment, traffic, policy)
        self._factor = deployment.gpus * mean_s / self._server_seconds(inputs, outputs).mean()
        self._token_gap_s = limits.ranks * batch * mean_s / outputs.mean()  # Little's law

    def _server_seconds(self, inputs: NDArray[Any], outputs: NDArray[Any]) -> Reals:
        prefill_s = inputs * np.interp(inputs, self._lengths, self._prefill_s)
        decode_s = outputs * np.interp(inputs + outputs / 2, self._lengths, self._decode_s)
        return np.asarray(prefill_s + decode_s)

    def gpu_seconds(self, inputs: ArrayLike, outputs: ArrayLike) -> Reals:
        return np.asarray(self._factor * self._server_seconds(np.asarray(inputs), np.asarray(outputs)))

    def kv_byte_seconds(self, inputs: ArrayLike, outputs: ArrayLike) -> Reals:
        held = np.interp(np.add(inputs, np.divide(outputs, 2)), self._lengths, self._held_bytes)
        return np.asarray(held * np.multiply(outputs, self._token_gap_s))
