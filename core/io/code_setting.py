"""A setting that names an object in the user's Python file, as `my_model.py:name`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from hwbed.core.errors import InputError, suggest
from hwbed.core.io.documents import inline
from hwbed.core.io.user_code import run_file, with_neighbours
from hwbed.core.settings import Sources


@dataclass(frozen=True)
class Code:
    path: Path
    name: str

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"

    def load(self) -> Any:
        """Run the file, and return the object. Each call makes a new one."""
        found = run_file(self.path)
        if self.name not in found:
            own = [name for name in found if not name.startswith("_")]
            known = suggest(self.name, own) if own else "It defines nothing."
            raise InputError(f"{self.path.name} has no '{self.name}'. {known}")
        return found[self.name]


def named_code(value: Any, info: ValidationInfo) -> Code:
    if isinstance(value, Code):
        return value
    file, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    if not file.endswith(".py") or not name.isidentifier():
        raise InputError(f"expected a Python file and a name in it, as mine.py:model; got {inline(value)}.")
    sources = Sources.of(info)
    # The value's type says whether its path starts at the scenario's folder or the working one.
    path = sources.path(file := type(value)(file))
    for each in sources.once("code", file, lambda: with_neighbours(path)):
        sources.record(each)
    return Code(path, name)


CodeSetting = Annotated[Code, PlainValidator(named_code), PlainSerializer(str)]
