"""Turns the `moe-top-k` study's settings into cells. Bad input is refused here, before any training."""

import itertools
from collections.abc import Iterator
from typing import Any

from hwbed.core.errors import InputError, require_packages
from hwbed.core.study import Cell, Context, Result, Study
from hwbed.methods.moe.bound import require_top_k
from hwbed.methods.moe.fit import FEWEST_KS
from hwbed.methods.moe.logs import read_logs
from hwbed.methods.moe.step.job import planned_job
from hwbed.methods.moe.study.accuracy import read_kernels, rows_of
from hwbed.methods.moe.study.cells import Compared, Logged, Simulated, Trained
from hwbed.methods.moe.study.constants import fit_as_set
from hwbed.methods.moe.study.settings import HEAD_SIZE, MoeTopK, Training
from hwbed.methods.moe.study.summary import summarize

_FEWEST_WINDOWS = 20


def _cell(work: Any, part: str, *, once: bool = False, **labels: Any) -> Cell:
    return Cell(work, {"part": part} | dict.fromkeys(("cluster", "seed", "rate")) | labels, once=once)


def _steps(settings: MoeTopK) -> Iterator[Cell]:
    for index, cluster in enumerate(settings.clusters):
        try:
            job = planned_job(cluster.gpu, settings.model, cluster.gpus, settings.step)
            for place, k in enumerate(settings.ks or ()):
                require_top_k(k, settings.model.expert_count, ("ks", place))
        except InputError as error:
            raise InputError(error.message, key=error.key or ("clusters", index)) from error
        work = Simulated(job, settings.candidates, settings.crossover)
        yield _cell(work, "step", once=True, cluster=cluster.name)


def _kernels(settings: MoeTopK) -> Iterator[Cell]:
    if settings.kernels:
        kernels = read_kernels(settings.kernels.path)
        for gpu in {cluster.gpu.name: cluster.gpu for cluster in settings.clusters}.values():
            if len(rows := rows_of(kernels, gpu)):
                yield _cell(Compared(rows, gpu), "kernels", once=True)


def _check_training(training: Training) -> None:
    for place, k in enumerate(training.ks or ()):
        require_top_k(k, training.experts, ("training", "ks", place))
    if len(training.trained_ks) < FEWEST_KS:
        problem = f"give {FEWEST_KS} values of K or more, so that one can be held out of the fit."
        raise InputError(problem, key=("training", "ks"))
    if training.task == "language":
        if training.hidden % HEAD_SIZE:
            problem = f"must be a multiple of {HEAD_SIZE}, the size of a head; got {training.hidden}."
            raise InputError(problem, key=("training", "hidden"))
        if (length := len(training.corpus())) < (least := _FEWEST_WINDOWS * training.context):
            problem = f"the text has {length:,} bytes, and a context of {training.context:,} needs {least:,}."
            raise InputError(f"{problem} Give a longer one.", key=("training", "text"))
        require_packages("give `constants` or `logs`, or install torch to train here", "torch")


def _constants(settings: MoeTopK) -> Iterator[Cell]:
    if logs := settings.logs:
        runs = read_logs(logs.file.path, settings.fitted_experts, decimal_mark=logs.decimal_mark)
        try:
            fit_as_set(runs, settings)
        except InputError as error:
            raise InputError(error.message, where=str(logs.file.path)) from error
        yield _cell(Logged(runs), "logs")
    elif not settings.constants:
        training = settings.training
        _check_training(training)
        for seed, rate in itertools.product(range(training.seeds), training.rates):
            yield _cell(Trained(training, rate, seed), "training", seed=seed, rate=rate)


def cells_of(settings: MoeTopK) -> list[Cell]:
    return [*_steps(settings), *_kernels(settings), *_constants(settings)]


def run(work: Simulated | Compared | Logged | Trained, context: Context) -> Result:
    return work.run(context)


STUDY = Study(
    settings=MoeTopK,
    cells=cells_of,
    run=run,
    summarize=summarize,
    basis="simulated",
    uses_device=True,
    one_thread=True,
)
