"""The `moe-top-k` study's units of work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from hwbed.core.hardware.calibration import LINK_CONSTANTS
from hwbed.core.hardware.gpu import Gpu, Link
from hwbed.core.study import Context, Result
from hwbed.methods.moe.job import Job
from hwbed.methods.moe.step import simulate_step
from hwbed.methods.moe.study.accuracy import kernel_errors
from hwbed.methods.moe.study.settings import Crossover, Training


@dataclass(frozen=True)
class Simulated:
    """One cluster's step at each K that fits, as it is and over the crossover's grid."""

    job: Job
    ks: Sequence[int]
    crossover: Crossover

    def run(self, context: Context) -> Result:
        job, seed = self.job, int(context.rng("routing").integers(2**31))
        steps = {k: simulate_step(job, k, seed) for k in self.ks}
        peak = job.gpus * job.gpu.tflops.bf16 * 1e12
        table = pd.DataFrame(
            {
                "k": k,
                "step_s": step.seconds,
                **{f"{part}_s": seconds for part, seconds in step.parts_s.items()},
                "flops_utilization": job.flops(k) / step.seconds / peak,
                "memory_gb": step.memory.needed / 1e9,
                "recomputed_layers": step.memory.recomputed_layers,
            }
            for k, step in steps.items()
        )
        grid = []
        links = sorted({*self.crossover.link_gb_s, *([job.gpu.link.bandwidth_gb_s] if job.gpu.link else [])})
        kept = {name: getattr(job.constants, name) for name in LINK_CONSTANTS}
        for index, link in enumerate(links):
            context.progress(index / len(links))
            own = (job.gpu.link or Link(bandwidth_gb_s=link)).model_copy(update={"bandwidth_gb_s": link})
            relinked = replace(job, gpu=job.gpu.changed(link=own, **kept))
            for k in self.ks:
                step = simulate_step(relinked, k, seed)
                grid += [
                    (link, passes * job.gpus * job.pass_tokens, k, replace(step, passes=passes).seconds)
                    for passes in sorted({*self.crossover.passes, job.passes})
                ]
        crossover = pd.DataFrame(grid, columns=["link_gb_s", "step_tokens", "k", "step_s"])
        by_link = crossover.pivot(index="link_gb_s", columns=["step_tokens", "k"], values="step_s")
        return Result(
            {"largest_k_that_fits": max(steps), "best_flops_utilization": table["flops_utilization"].max()},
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
