"""What runs in a worker process: a job by its name, with any fault turned into an answer."""

import gc
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_json

from hwbed import catalog
from hwbed.core.errors import InputError, dotted
from hwbed.execution.tasks import Watcher, attempt
from hwbed.explorer.gate import Gate, MissingFile
from hwbed.explorer.job import Answer, Function, Job, Stopped
from hwbed.explorer.jobs import command, crossover, export, load_curve, overview, pins, plan, sweep
from hwbed.explorer.questions import question_in
from hwbed.sim.traffic.traces import NAME_A_TOKENIZER
from hwbed.sweep.expand import expand
from hwbed.sweep.read import read

QUICK: dict[str, Function] = {
    "overview": overview.answer,
    "load-curve": load_curve.answer,
    "pins": pins.answer,
    "command": command.answer,
    "export": export.texts,
}
LONG: dict[str, Function] = {
    "sweep": sweep.answer,
    "crossover": crossover.answer,
    "plan": plan.answer,
    "report": export.report,
}
_CHOOSE_A_TOKENIZER = "Choose one that is the same or close, or upload its tokenizer.json."


class Call(NamedTuple):
    name: str
    request: dict[str, Any]
    gate: Gate
    stop_file: Path


def warm_up(nothing: None, watch: Watcher) -> int:
    """Load the engine, compiling it the first time, and return this process's id."""
    example = read(catalog.shipped_scenarios()["serving"], {"workload.requests": 100})
    attempt(expand(example).tasks("cpu")[0], watch)
    gc.freeze()  # or the collector would walk all that is imported, in the middle of an answer
    return os.getpid()


def perform(call: Call, watch: Watcher) -> bytes:
    """Return a line of JSON, with the answer or the error."""
    job, reply = Job(call.request, call.gate, call.stop_file, watch), Answer()
    with suppress(Stopped):
        try:
            reply = {"answer": (QUICK | LONG)[call.name](job)}
        except InputError as error:
            reply = {"error": _refusal(error, call.gate)}
        except Exception as error:
            traceback.print_exception(error, file=sys.stderr)
            reply = fault(f"hwbed failed with {type(error).__name__}. Its terminal has the details.")
    return line(reply)


def fault(message: str) -> Answer:
    return {"error": {"message": message, "key": ""}}


def line(reply: Answer) -> bytes:
    return to_json(reply, inf_nan_mode="null", fallback=lambda value: value.tolist()) + b"\n"


def _refusal(error: InputError, gate: Gate) -> Answer:
    is_in_a_file = any(path in error.where for path in gate.opened)
    key, message = gate.key_of(error), str(error) if is_in_a_file else error.message
    traces = [(Path(path), own) for path, (_, own) in gate.opened.items() if own[-2:] == ("trace", "file")]
    if question := question_in(error, traces[0][0]) if traces else None:
        key = traces[0][1]
    elif message.endswith(NAME_A_TOKENIZER):
        key, message = (*key, "tokenizer"), message.removesuffix(NAME_A_TOKENIZER) + _CHOOSE_A_TOKENIZER
    return {
        "message": gate.without_paths(message),
        "key": dotted(key),
        "needs_file": isinstance(error, MissingFile),
        "question": question,
    }
