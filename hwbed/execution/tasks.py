"""One repeat of one cell, and what comes of running it."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.models.hub import pinned
from hwbed.core.study import Context, Result


@dataclass(frozen=True)
class Task:
    run: Callable[[Any, Context], Result]
    work: Any
    context: Context
    timed: bool = False
    revisions: Mapping[str, str] = field(default_factory=dict)
    """The commit of each Hub model, as the client found it."""


@dataclass(frozen=True)
class Failure:
    message: str
    details: str = ""
    input_error: InputError | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, InputError):
            return cls(str(error), input_error=error)
        return cls(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


Answer = Result | Failure
Watcher = Callable[[float], None]
"""Takes how much is done of the cells that have no answer yet."""


def attempt(task: Task, progress: Watcher) -> Answer:
    try:
        with pinned(dict(task.revisions)):
            return task.run(task.work, replace(task.context, progress=progress))
    except (Exception, SystemExit) as error:
        return Failure.of(error)
