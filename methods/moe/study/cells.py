"""The `moe-top-k` study's units of work."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from hwbed.core.errors import InputError
from hwbed.core.hardware.calibration import LINK_CONSTANTS
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.study import Context, Result
from hwbed.methods.moe.step.job import Job
from hwbed.methods.moe.step.search import DoesNotFitError, Step, simulate_step
from hwbed.methods.moe.study.accuracy import kernel_errors
from hwbed.methods.moe.study.settings import Crossover, Training


def _row(job: Job, k: int, step: Step) -> dict[str, Any]:
    peak = job.gpus * 1e12 * ((job.is_fp8 and job.gpu.tflops.fp8) or job.gpu.tflops.bf16)
    return {
        "k": k,
        "layout": str(step.layout),
        "micro_batch": step.layout.micro_batch,
        "recomputed": step.recomputed,
        "optimiser_precision": step.optimiser_precision,
        "overlapped": step.overlapped,
        "step_s": step.seconds,
        "band": step.band,
        **{f"{part}_s": seconds for part, seconds in step.parts_s.items()},
        "flops_utilization": job.flops(k) / step.seconds / peak,
        "memory_gb": step.memory.needed / 1e9,
    }


@dataclass(frozen=True)
class Simulated:
    """One cluster's fastest step at each K that fits, as it is and over the crossover's grid."""

    job: Job
    ks: Sequence[int]
    crossover: Crossover

    def _grid(self) -> Iterator[Job]:
        job, link = self.job, self.job.gpu.link
        gpus = [job.gpu]
        if link:
            kept = {name: getattr(job.constants, name) for name in LINK_CONSTANTS}
            bandwidths = sorted({*self.crossover.link_gb_s, link.bandwidth_gb_s})
            gpus = [
                job.gpu.changed(link=link.model_copy(update={"bandwidth_gb_s": it}), **kept)
                for it in bandwidths
            ]
        one_pass = job.gpus * (job.recipe.micro_batch or 1)
        for sequences in sorted(
            {*(passes * one_pass for passes in self.crossover.passes), job.recipe.sequences}
        ):
            recipe = job.recipe.model_copy(update={"sequences": sequences})
            yield from (replace(job, gpu=gpu, recipe=recipe) for gpu in gpus)

    def _crossover(self, ks: Sequence[int], seed: int, context: Context) -> pd.DataFrame:
        rows, jobs = [], list(self._grid())
        for index, job in enumerate(jobs):
            context.progress(index / len(jobs))
            link = job.gpu.link.bandwidth_gb_s if job.gpu.link else 0
            with contextlib.suppress(InputError):  # A layout that is fixed may not take every batch.
                for k in ks:
                    rows.append((link, job.step_tokens, k, simulate_step(job, k, seed).seconds))
        return pd.DataFrame(rows, columns=["link_gb_s", "step_tokens", "k", "step_s"])

    def run(self, context: Context) -> Result:
        job, seed = self.job, int(context.rng("routing").integers(2**31))
        rows, refusal = [], ""
        for k in sorted({*self.ks, job.model.experts_per_token}):
            try:
                rows.append(_row(job, k, simulate_step(job, k, seed)))
            except DoesNotFitError as error:  # A larger K needs more still.
                refusal = error.message
                break
        if not (ks := [row["k"] for row in rows if row["k"] in self.ks]):
            return Result({"largest_k_that_fits": 0}, details={"refusal": refusal})
        table, crossover = pd.DataFrame(rows), self._crossover(ks, seed, context)
        by_link = crossover.pivot(index="link_gb_s", columns=["step_tokens", "k"], values="step_s")
        return Result(
            {"largest_k_that_fits": max(ks), "best_flops_utilization": table["flops_utilization"].max()},
            {"steps": table, "crossover_steps": crossover},
            checks={
                "No step outruns the GPUs' peak FLOP/s": bool((table["flops_utilization"] < 1).all()),
                "A faster link never slows a step": not (by_link.diff() > 1e-9 * by_link).to_numpy().any(),
            },
        )


@dataclass(frozen=True)
class Trained:
    settings: Training
    rate: float
    seed: int

    def run(self, context: Context) -> Result:
        from hwbed.methods.moe.study.training import train_all

        runs = train_all(self.settings, self.rate, self.seed, context)
        return Result({"runs": len(runs), "best_loss": runs["loss"].min()}, {"runs": runs})


@dataclass(frozen=True)
class Logged:
    runs: pd.DataFrame

    def run(self, context: Context) -> Result:
        return Result({"observations": len(self.runs)}, {"logged_runs": self.runs})


@dataclass(frozen=True)
class Compared:
    rows: pd.DataFrame
    gpu: Gpu

    def run(self, context: Context) -> Result:
        errors = kernel_errors(self.rows, self.gpu, context.rng("kernel routing"))
        return Result({"median_kernel_error": errors["Median error (%)"].iloc[0] / 100}, {"errors": errors})
