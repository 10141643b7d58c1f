"""The YAML that describes a user's kernel or Python function."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from hwbed import emu
from hwbed.core.errors import InputError, Key
from hwbed.core.io.documents import Document, inline, read_yaml
from hwbed.core.io.files import PathText, read_text
from hwbed.core.io.user_code import with_neighbours
from hwbed.core.settings import Count, FileSetting, FormatVersion, Settings, Sources, one_of, validate
from hwbed.emu.arrays import FLOAT_TYPES, SIXTEEN_BITS
from hwbed.emu.cuda.compiler import checked_architecture
from hwbed.emu.settings import FormatName
from hwbed.methods.kernels.task import FAMILIES, OPERATIONS, Task

_MOST_MULTIPLE = 8192
_FOR_CUDA = ("architecture", "options", "grid", "block", "shared_bytes", "zeroed", "allow_unwritten_shared")
_listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])

Architecture = Annotated[str, BeforeValidator(checked_architecture)]


def _with_its_path(option: str) -> str:
    found = re.fullmatch(r"(-I ?|--include-path=|-include[ =]|--pre-include=)(.+)", option)
    return PathText(Path(found[2]), start=found[1]) if found else option


_Option = Annotated[str, AfterValidator(_with_its_path)]
_Expression = Annotated[str, BeforeValidator(inline)]
_Dimensions = Annotated[tuple[_Expression, ...], _listed, Field(min_length=1, max_length=3)]
_FloatType = Annotated[str, one_of("type", *FLOAT_TYPES)]


class Sizes(Settings):
    m: Count | None = None
    n: Count | None = None
    k: Count | None = None


class Description(Settings):
    """A kernel, and the operation that it should match. docs/validation.md has the keys."""

    format_version: FormatVersion = 1
    source: FileSetting
    entry: str
    operation: Annotated[str, one_of("operation", *OPERATIONS)]
    format: FormatName = "mixfp4"
    dtype: _FloatType | None = None
    output_dtype: _FloatType = "float32"
    accumulate: Annotated[str, one_of("accumulation", "any", "ordered", "exact")] = "any"
    scale_layout: Annotated[str, one_of("layout", "rows", "swizzled")] = "rows"
    arguments: tuple[_Expression, ...] | None = None
    multiples: Sizes = Sizes()
    most: Sizes = Sizes()
    skip: Annotated[tuple[Annotated[str, one_of("family", *FAMILIES)], ...], _listed] = ()
    architecture: Architecture | None = None
    options: Annotated[tuple[_Option, ...], _listed] = ()
    grid: _Dimensions | None = None
    block: _Dimensions | None = None
    shared_bytes: _Expression = "0"
    zeroed: bool = False
    allow_unwritten_shared: bool = False
    tensors: Annotated[str, one_of("library", "numpy", "torch", "torch-cuda", "cupy")] = "numpy"

    @property
    def is_python(self) -> bool:
        return self.source.path.suffix.lower() == ".py"

    @property
    def task(self) -> Task:
        takes_scale = self.arguments is None or any("tensor_scale" in each for each in self.arguments)
        return Task(
            self.operation,
            emu.get_format(self.format),
            self.dtype or ("bfloat16" if self.operation == "gemm-w4a16" else "float32"),
            self.accumulate,
            self.output_dtype,
            self.scale_layout == "swizzled",
            self.multiples.model_dump(exclude_none=True),
            self.most.model_dump(exclude_none=True),
            self.skip if takes_scale else (*self.skip, "given-scale"),
        )

    def unused(self) -> Iterator[tuple[Key, str]]:
        task, of = self.task, f"{self.operation} has no use for it"
        for name in _FOR_CUDA if self.is_python else ("tensors",):
            yield (name,), f"the source is {'Python' if self.is_python else 'CUDA'}"
        uses = {
            "dtype": "x" in task.signature.inputs,
            "output_dtype": "out" in task.signature.outputs,
            "accumulate": task.is_product,
            "scale_layout": self.operation != "max",
        }
        yield from (((name,), of) for name, used in uses.items() if not used)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        task = self.task
        for (name, *_), why in self.unused():
            if name in self.model_fields_set:
                raise InputError(f"this is not used, since {why}. Remove it.", key=(name,))
        for name in () if self.is_python else ("arguments", "grid", "block"):
            if getattr(self, name) is None:
                raise InputError("a CUDA kernel needs this, and it is missing.", key=(name,))
        for name in "mnk":
            if name not in task.signature.sizes and (name in task.multiples or name in task.most):
                limit = "multiples" if name in task.multiples else "most"
                raise InputError(f"{self.operation} has no {name}.", key=(limit, name))
            if task.step(name) > (most := task.most.get(name, _MOST_MULTIPLE)):
                key = ("most" if name in task.most else "multiples", name)
                raise InputError(
                    f"no {name} is both a multiple of {task.step(name):,} and at most {most:,}.", key=key
                )
        if self.operation == "gemm-w4a16":
            _require_decode_settings(task)
        return self


def _require_decode_settings(task: Task) -> None:
    if task.dtype not in SIXTEEN_BITS:
        raise InputError("the activations of gemm-w4a16 are bfloat16 or float16.", key=("dtype",))
    if task.accumulate != "any" and (task.accumulate == "exact" or not task.format.fits_kernels):
        raise InputError(
            f"gemm-w4a16 in {task.format.name} has no such contract. Use any.", key=("accumulate",)
        )


def read_description(path: Path, sources: Sources | None = None) -> tuple[Description, Document]:
    if path.suffix.lower() in (".cu", ".cuh", ".py"):
        raise InputError(
            "give a YAML file that names this source and its kernel, as examples/kernels shows.",
            where=str(path),
        )
    document, own = read_yaml(path), Sources(path.parent, sources.files if sources else {})
    description = validate(Description, document, own)
    files = with_neighbours(description.source.path) if description.is_python else _with_headers(description)
    for file in files:
        own.record(file)
    return description, document


def _with_headers(description: Description) -> list[Path]:
    """Return the source, and the headers that it includes, directly or not, except the toolkit's."""
    source = description.source.path
    named = [option.path for option in description.options if isinstance(option, PathText)]
    folders = [source.parent, *filter(Path.is_dir, named)]
    found = [source, *filter(Path.is_file, named)]
    seen = {file.resolve() for file in found}
    for file in found:
        for name in re.findall(r'#\s*include\s*["<]([^">\n]+)', read_text(file)):
            for header in (folder / name for folder in (file.parent, *folders)):
                if header.is_file() and header.resolve() not in seen:
                    seen.add(header.resolve())
                    found.append(header)
    return found
