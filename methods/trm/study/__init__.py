"""Turns the `trm` study's settings into cells. Bad models and data are refused here, before any runs."""

from collections.abc import Iterable, Iterator
from typing import Any

from hwbed.core.errors import InputError, about
from hwbed.core.study import Cell, Context
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view.jobs import Costing, Jobs
from hwbed.methods.shared.language.model import prompt_tokens, require_libraries
from hwbed.methods.shared.language.records import paragraphs, python_reference
from hwbed.methods.trm.study.cells import Enumerated, Measured, Trained
from hwbed.methods.trm.study.settings import Trm
from hwbed.methods.trm.study.summary import summarize


def _requests(settings: Trm) -> list[str]:
    if settings.mismatch.prompts:
        return [record.request for record in settings.mismatch.prompts.items]
    texts = (record.text.split() for record in paragraphs(python_reference()))
    return [f"Explain this: {' '.join(words)}" for words in texts if 20 <= len(words) <= 40]


def _require_roundable(model: Any, formats: Iterable[str]) -> None:
    from hwbed.methods.trm.rollouts import rounded_weights

    with about("model"):
        for format in formats:
            rounded_weights(model, format)


def _mismatch(settings: Trm) -> Iterator[Cell]:
    model, tokenizer = settings.checked()
    plan, requests = settings.mismatch, _requests(settings)
    prompts = [prompt_tokens(tokenizer, requests[index % len(requests)]) for index in range(plan.responses)]
    longest = max(map(len, prompts))
    settings.require_room(longest + 1, "mismatch.prompts")
    settings.require_room(longest + plan.new_tokens, "mismatch.new_tokens")
    _require_roundable(model, plan.formats)
    for format in plan.formats:
        yield Cell(Measured(settings, format, prompts), {"part": "mismatch", "format": format}, once=True)


def _training(settings: Trm) -> Iterator[Cell]:
    from hwbed.methods.trm.study.policy import task_of

    training = settings.training
    if training.policy == "model":
        model, _ = settings.checked()
        _require_roundable(model, (each.format for each in training.rollouts))
    task = task_of(settings, Context())
    if training.policy == "small":
        least = min(len(str(problem.number)) for problem in task.train)
        if task.new_tokens < least:
            message = f"no response could be right: the shortest answer's number takes {least} tokens."
            raise InputError(message, key=("training", "new_tokens"))
    else:
        blamed = "new_tokens" if training.new_tokens else "problems" if training.problems else "size"
        settings.require_room(task.longest, f"training.{blamed}")
    yield Cell(Trained(settings), {"part": "training", "format": None})


def cells_of(settings: Trm) -> list[Cell]:
    require_libraries()
    made = []
    if "bounds" in settings.parts:
        made.append(Cell(Enumerated(settings.bounds), {"part": "bounds", "format": None}, once=True))
    if "mismatch" in settings.parts:
        made += _mismatch(settings)
    if "training" in settings.parts:
        made += _training(settings)
    return made


def jobs_of(settings: Trm, context: Context) -> Jobs:
    from hwbed.methods.trm.study.hardware import jobs

    return jobs(settings, context)


STUDY = workload_study(
    settings=Trm,
    cells=cells_of,
    summarize=summarize,
    costing=Costing(jobs_of, weightless=True, require=Trm.require_config),
    basis="emulated and measured",
)
