"""A scheduler that is one function in the user's file, named as `mine.py:decide`."""

import functools
import inspect
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any

from pydantic import PlainValidator, ValidationInfo

from hwbed.core.errors import InputError
from hwbed.core.io.code_setting import Code, named_code
from hwbed.core.io.files import PathText
from hwbed.core.io.user_code import digest_of
from hwbed.sim.engine.policy import Policy

_STATE = (0.0,) * 64


def own_name(value: Any, info: ValidationInfo) -> str:
    """Return the name with an absolute path, once the function has loaded."""
    code = named_code(value, info)
    name = PathText(code.path.absolute(), f":{code.name}")
    own_policy(name)
    return name


OwnPolicy = Annotated[str, PlainValidator(own_name)]


def title_of(scheduler: str) -> str:
    """Return what tables call a scheduler, shipped or not."""
    return Path(scheduler).name


def own_policy(name: str) -> Policy:
    file, _, function = name.rpartition(":")
    return _loaded(Code(Path(file), function), digest_of(Path(file)))


@functools.lru_cache(maxsize=32)
def _loaded(code: Code, digest: str) -> Policy:
    """Keep the function until its files change, so that it is compiled once."""
    decide = code.load()
    if not isinstance(decide, FunctionType) or len(inspect.signature(decide).parameters) != 5:
        raise InputError(f"{code.name} must be a plain function of (server, limits, cost, history, state).")
    return Policy(decide, _STATE)
