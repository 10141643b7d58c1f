"""Fits the factors to the public runs: to all of them, and once more without each family."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.core.hardware.calibration import HOST_CONSTANTS
from hwbed.serving.accuracy import real_runs
from hwbed.serving.accuracy.corpus import MOST_OF_A_FAMILY, PublicRun, accepted, evenly_spaced, read_corpus
from hwbed.serving.accuracy.engine_kernels import read_tables
from hwbed.serving.accuracy.priors import kernel_priors, run_priors
from hwbed.serving.accuracy.regression import Evidence, Priors, Problem, problem_of, solve
from hwbed.serving.accuracy.sensitivity import linearised
from hwbed.sim.cost.constants import kin_of
from hwbed.sim.cost.factors import Effect
from hwbed.sim.stacks.stack import load_stack

Effects = tuple[Effect, ...]
_ROUNDS, _STRIDE = 5, 0.75
_AUTHORS_NOISE = 0.4
"""The EB authors' runs are fully described, so they count as this much less noisy than the others."""
_GUESSED_LENGTHS_NOISE = 10.0
"""Only the mean lengths of ShareGPT's runs are known. Where all are sent at once, mean TPOT hangs on the
shortest outputs, which wait out every prefill."""


def _descend(priors: Priors, evidence: Callable[[Effects], Sequence[Evidence]]) -> tuple[Floats, Problem]:
    """Take damped Gauss-Newton steps. Return the logarithms, and the last linear problem."""
    at = priors.means
    for _ in range(_ROUNDS):
        problem = problem_of(evidence(priors.with_factors(at)), priors, at)
        found = solve(problem, priors)
        at = at + _STRIDE * (found - at)
    return found, problem


def kernel_effects(wheel: Path) -> Effects:
    tables = list(read_tables(wheel))
    priors = kernel_priors(table.kin for table in tables)
    return priors.with_factors(
        _descend(priors, lambda effects: [each.evidence(effects) for each in tables])[0]
    )


def _without_own_stack(run: PublicRun) -> PublicRun:
    """A profile's own slowdowns and host times would hide the factors."""
    server = run.deployment
    cleared = dict.fromkeys((*HOST_CONSTANTS, "stack", "slowdowns", "host_times"))
    calibration = server.gpu.calibration.model_copy(update=cleared)
    gpu = server.gpu.model_copy(update={"calibration": calibration, "coverage": ()})
    return replace(run, deployment=replace(server, gpu=gpu))


def _as_public(each: real_runs.Published) -> PublicRun:
    real, known = each.run, each.run.measured
    measured = {
        "throughput": known["request_throughput"] * real.traffic.output_tokens.mean(),
        "mean_tpot": known["mean_tpot_ms"],
        "mean_ttft": known["mean_ttft_ms"],
    }
    return PublicRun(real.label, each.family, real.server.deployment(), real.traffic, measured)


def _training_runs(data: Path) -> Iterator[tuple[PublicRun, float]]:
    """Yield each run, with how noisy it is taken to be."""
    rows = evenly_spaced(read_corpus(data).query("scored == 1"), MOST_OF_A_FAMILY)
    # TensorRT-LLM's overview leaves out the KV type of NVIDIA's checkpoints, which nearly all ask for FP8.
    is_unstated = (rows["dataset"] == "offline batch") & rows["kv_dtype"].isna()
    for row, run in accepted(rows.assign(kv_dtype=rows["kv_dtype"].mask(is_unstated, "fp8")), data):
        is_guessed = row.length_spread == "sharegpt" and run.traffic.concurrency is None
        yield _without_own_stack(run), _GUESSED_LENGTHS_NOISE if is_guessed else 1.0
    mixed = [each for each in real_runs.grid(data) if each.scheduler == "mb"]
    for each in mixed[::5]:
        yield _without_own_stack(_as_public(each)), _AUTHORS_NOISE
    # This log's layers were timed on its own server, so it keeps them and shows what the host adds.
    yield _as_public(next(real_runs.request_logs(data))), _AUTHORS_NOISE


class Refit:
    def __init__(self, data: Path, wheel: Path) -> None:
        training = list(_training_runs(data))
        self._families: list[str] = []

        def evidence(effects: Effects) -> list[Evidence]:
            found = [linearised(run, effects, noise) for run, noise in training]
            self._families = [
                run.family for (run, _), its in zip(training, found, strict=True) for _ in its.misses
            ]
            return found

        kins = (kin_of(run.deployment.gpu, load_stack(run.deployment.stack)) for run, _ in training)
        self._priors = run_priors(kins, kernel_effects(wheel))
        logarithms, self._problem = _descend(self._priors, evidence)
        self.effects = self._priors.with_factors(logarithms)

    def without(self, family: str) -> Effects:
        """Solve again from the priors, blind to a family. The other runs keep the slopes of the whole fit."""
        return self._priors.with_factors(
            solve(self._problem, self._priors, np.array(self._families) != family)
        )
