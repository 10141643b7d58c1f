"""Turns the `fatigue-index` study's settings into cells. Bad models and data are refused before any runs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hwbed import emu
from hwbed.core.errors import InputError, about
from hwbed.core.study import Cell, Context, Metric
from hwbed.emu.models.torch_model import plan_model
from hwbed.methods.fatigue.index import PUBLISHED
from hwbed.methods.fatigue.study import prompts
from hwbed.methods.fatigue.study.settings import Fatigue
from hwbed.methods.fatigue.study.summary import summarize
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view.jobs import Costing, Jobs
from hwbed.methods.shared.language.model import bare_tokens, prompt_tokens
from hwbed.methods.shared.language.records import Record, python_reference

_LABELS = ("part", "decoding", "format", "filler_tokens", "position", "batch")
_SEAM_TOKENS = 16  # Filler is cut as tokens and joined as text, which can add a few.


def _cell(work: Any, part: str, *, once: bool, **labels: Any) -> Cell:
    return Cell(work, dict.fromkeys(_LABELS) | {"part": part} | labels, once)


def _questions(settings: Fatigue) -> Sequence[Record]:
    questions = settings.questions.having("question") if settings.questions else prompts.invented_questions()
    counts = {"prompts": settings.prompts}
    if settings.context.filler_tokens:
        counts["context.prompts"] = settings.context.prompts
        if bare := next((record for record in questions if not record.text), None):
            remedy = "Add a `context` column, or set context.filler_tokens to []."
            raise InputError(f"{bare.id} has no evidence for the long contexts. {remedy}", key=("questions",))
    for key, count in counts.items():
        if count > len(questions):
            raise InputError(f"there are only {len(questions):,} questions.", key=tuple(key.split(".")))
    return questions


def _lengths(tokenizer: Any, requests: Sequence[str]) -> list[int]:
    bare = list(map(len, tokenizer(list(requests), verbose=False)["input_ids"]))
    template = len(prompt_tokens(tokenizer, requests[0])) - bare[0]
    return [length + template for length in bare]


def _halves(settings: Fatigue) -> tuple[str, str]:
    texts = [each.text for each in settings.text.having("text")] if settings.text else [python_reference()]
    text = "\n\n".join(texts)
    return text[: len(text) // 2], text[len(text) // 2 :]


def _calibration(settings: Fatigue, tokenizer: Any, prompt_length: int) -> Cell:
    from hwbed.methods.fatigue.calibration import FEWEST_PROBES, cut, spaced
    from hwbed.methods.fatigue.study.cells import Calibrated

    length, most = prompt_length + settings.new_tokens, settings.calibration_windows
    halves = [spaced(cut(tokenizer, half, length), most) for half in _halves(settings)]
    needed = -(-FEWEST_PROBES // ((settings.new_tokens - 1) // PUBLISHED.probe_every))
    if (found := min(map(len, halves))) < needed:
        message = f"calibration needs {needed} windows of {length:,} tokens from each half of the text"
        blamed = "calibration_windows" if most < needed else "text"
        raise InputError(f"{message}, and has {found}.", key=(blamed,))
    return _cell(Calibrated(settings, *halves), "calibration", once=True)


def _long_contexts(settings: Fatigue, tokenizer: Any, questions: Sequence[Record]) -> Iterator[Cell]:
    from hwbed.methods.fatigue.study.cells import Asked

    if not (longest := max(settings.context.filler_tokens, default=0)):
        return
    own = max(_lengths(tokenizer, [prompts.request(each, prompts.evidence(each)) for each in questions]))
    settings.require_room(own + longest + _SEAM_TOKENS + settings.context.new_tokens, "context.filler_tokens")
    filler = np.array(bare_tokens(tokenizer, _halves(settings)[1]))
    if len(filler) < longest:
        message = f"its second half has {len(filler):,} tokens, and the filler needs {longest:,}."
        raise InputError(message, key=("text",))
    plain = Asked(settings, tokenizer, questions, settings.decodings[0], filler=filler)
    for length, position in settings.context.arms:
        work = replace(plain, filler_tokens=length, position=position, audited=position == "end")
        labels = {"decoding": plain.decoding.name, "filler_tokens": length, "position": position}
        yield _cell(work, "context", once=not settings.repeat_stress, **labels)


def cells_of(settings: Fatigue) -> list[Cell]:
    model, tokenizer = settings.checked()  # First, since it says what to install.
    from hwbed.methods.fatigue.calibration import read_as_written
    from hwbed.methods.fatigue.study.cells import Asked
    from hwbed.methods.fatigue.study.overhead import Timed

    questions, first, timing = _questions(settings), settings.decodings[0], settings.overhead
    with about("model"):
        read_as_written(model, np.zeros((1, 4), np.int64), 1, PUBLISHED, 1)  # Can its signals be read at all?
    with about("formats"):
        for name in settings.formats:
            plan_model(model, emu.get_format(name), (), activations=False)
    lengths = _lengths(tokenizer, list(map(prompts.request, questions)))
    settings.require_room(max(lengths) + settings.new_tokens, "new_tokens")
    if timing.batch_sizes:
        settings.require_room(timing.prompt_tokens + timing.decode_steps + 1, "overhead")

    made = [_calibration(settings, tokenizer, int(np.median(lengths)))]
    for decoding in settings.decodings:
        work = Asked(settings, tokenizer, questions, decoding, audited=decoding is first)
        made.append(_cell(work, "detection", once=False, decoding=decoding.name))
    once = not settings.repeat_stress
    for name in settings.formats:
        work = Asked(settings, tokenizer, questions, first, name)
        made.append(_cell(work, "precision", once=once, decoding=first.name, format=name))
    made += _long_contexts(settings, tokenizer, questions)
    made += [_cell(Timed(settings, rows), "overhead", once=True, batch=rows) for rows in timing.batch_sizes]
    return made


def jobs_of(settings: Fatigue, context: Context) -> Jobs:
    from hwbed.methods.fatigue.study.hardware import jobs

    return jobs(settings, context)


STUDY = workload_study(
    settings=Fatigue,
    cells=cells_of,
    summarize=summarize,
    costing=Costing(jobs_of, weightless=True, require=Fatigue.require_config),
    metrics=(
        Metric("mean_index", "Mean published index", higher_is_better=False),
        Metric("repetition", "Repeated trigrams", higher_is_better=False),
    ),
)
