"""The YAML that describes a user's kernel or Python function."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from hwbed import emu
from hwbed.core.errors import InputError, Key
from hwbed.core.io.documents import Document, inline, read_yaml
from hwbed.core.io.files import PathText, read_text
from hwbed.core.io.user_code import with_neighbours
from hwbed.core.settings import (
    Count,
    FileSetting,
    FormatVersion,
    Positive,
    Settings,
    Sources,
    one_of,
    validate,
)
from hwbed.emu.arrays import FLOAT_TYPES, SIXTEEN_BITS
from hwbed.emu.cuda.assembler import target_of
from hwbed.emu.cuda.compiler import checked_architecture
from hwbed.emu.gemm import CONTRACTS
from hwbed.emu.reference import w4a4
from hwbed.emu.settings import FormatName
from hwbed.methods.kernels.plans import require_judgeable
from hwbed.methods.kernels.task import FAMILIES, OPERATIONS, Task
from hwbed.methods.kernels.triton_source import files_of

_MOST_MULTIPLE = 8192
_LAUNCHED = ("architecture", "grid", "zeroed", "arrays", "repack")
_OF_THREADS = (*_LAUNCHED, "block", "shared_bytes", "allow_unwritten_shared")
_OWN_KEYS = {
    "CUDA": (*_OF_THREADS, "options", "include"),
    "PTX": _OF_THREADS,
    "Triton": (*_LAUNCHED, "keywords"),
    "Python": ("tensors",),
}
_REQUIRED = {
    **dict.fromkeys(("CUDA", "PTX"), ("arguments", "grid", "block")),
    **{"Triton": ("grid",), "Python": ()},
}
_ARRAY_TYPES = (
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *(*FLOAT_TYPES, "float64", "float8_e4m3fn", "float8_e5m2", "bool"),
)
_listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])

Architecture = Annotated[str, BeforeValidator(checked_architecture)]


def _with_its_path(option: str) -> str:
    found = re.fullmatch(r"(-I ?|--include-path=|-include[ =]|--pre-include=)(.+)", option)
    return PathText(Path(found[2]), start=found[1]) if found else option


def _folder(value: Any, info: ValidationInfo) -> Path:
    if not (
        path := Sources.of(info).path(value if isinstance(value, str | Path) else inline(value))
    ).is_dir():
        raise InputError(f"there is no folder {path}.")
    return path


def _argument(value: Any) -> str | dict[str, str]:
    if not isinstance(value, dict):
        return inline(value)
    for name in value or [""]:
        if not re.fullmatch(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*|\[\d+\])*", str(name)):
            raise InputError(f"'{name}' is no field's name, such as rows, shape.rows or strides[0].")
    return {str(name): inline(item) for name, item in value.items()}


_Argument = Annotated[str | dict[str, str], BeforeValidator(_argument)]
_Option = Annotated[str, AfterValidator(_with_its_path)]
_Expression = Annotated[str, BeforeValidator(inline)]
_Dimensions = Annotated[tuple[_Expression, ...], _listed, Field(min_length=1, max_length=3)]
_FloatType = Annotated[str, one_of("type", *FLOAT_TYPES)]


class Sizes(Settings):
    m: Count | None = None
    n: Count | None = None
    k: Count | None = None


class FurtherArray(Settings):
    """An array beside the operation's own; or, with no shape, another type for one of those."""

    dtype: Annotated[str, one_of("type", *_ARRAY_TYPES)]
    shape: Annotated[tuple[_Expression, ...], _listed, Field(min_length=1)] | None = None
    fill: _Expression | None = None

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if self.fill is not None and self.shape is None:
            raise InputError("an array that is filled needs a `shape`.")
        return self


class Description(Settings):
    """A kernel, and the operation that it should match. docs/validation.md has the keys."""

    format_version: FormatVersion = 1
    source: FileSetting
    entry: str
    operation: Annotated[str, one_of("operation", *OPERATIONS)]
    format: FormatName = "mixfp4"
    dtype: _FloatType | None = None
    output_dtype: _FloatType = "float32"
    accumulate: Annotated[str, one_of("accumulation", "any", *CONTRACTS)] = "any"
    match: Annotated[str, one_of("match", "exact", "rounding")] = "exact"
    element_rounding: Annotated[str, one_of("rounding", "even", "nearest", "stochastic")] = "even"
    shapes: Annotated[tuple[Sizes, ...], _listed] = ()
    tensor_scale: Annotated[Positive, Field(ge=2**-100, le=2**100)] | None = None
    scale_layout: Annotated[str, one_of("layout", "rows", "swizzled")] = "rows"
    arguments: tuple[_Argument, ...] | None = None
    keywords: dict[str, _Expression] = Field(default_factory=dict)
    arrays: dict[str, FurtherArray] = Field(default_factory=dict)
    repack: FileSetting | None = None
    multiples: Sizes = Sizes()
    most: Sizes = Sizes()
    skip: Annotated[tuple[Annotated[str, one_of("family", *FAMILIES)], ...], _listed] = ()
    architecture: Architecture | None = None
    options: Annotated[tuple[_Option, ...], _listed] = ()
    include: Annotated[tuple[Annotated[Path, BeforeValidator(_folder)], ...], _listed] = ()
    grid: _Dimensions | None = None
    block: _Dimensions | None = None
    shared_bytes: _Expression = "0"
    zeroed: bool = False
    allow_unwritten_shared: bool = False
    tensors: Annotated[str, one_of("library", "numpy", "torch", "torch-cuda", "cupy")] = "numpy"

    @property
    def language(self) -> str:
        suffix = self.source.path.suffix.lower()
        if suffix == ".py":
            return "Triton" if self.grid or self.keywords else "Python"
        return "PTX" if suffix == ".ptx" else "CUDA"

    @property
    def is_python(self) -> bool:
        return self.language == "Python"

    @property
    def passed(self) -> list[str]:
        """The text of every argument, keyword and field."""
        items = [*(self.arguments or ()), self.keywords]
        return [text for each in items for text in ([each] if isinstance(each, str) else each.values())]

    @property
    def wanted_architecture(self) -> str | None:
        """PTX for a target before the default one runs on any later GPU, and asks for none."""
        target = target_of(self.source.path) if self.language == "PTX" else None
        is_general = not target or (target[-1].isdigit() and int(target[3:]) <= 90)
        return self.architecture or (None if is_general else checked_architecture(target))

    @property
    def task(self) -> Task:
        texts = [*self.passed, *(each.fill or "" for each in self.arrays.values())]
        texts += [read_text(self.repack.path)] if self.repack else []
        takes_scale = (self.is_python and self.arguments is None) or "tensor_scale" in " ".join(texts)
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
            match=self.match,
            element_rounding=self.element_rounding,
            shapes=tuple(each.model_dump(exclude_none=True) for each in self.shapes),
            tensor_scale=self.tensor_scale,
            is_described=True,
        )

    def unused(self) -> Iterator[tuple[Key, str]]:
        task, of = self.task, f"{self.operation} has no use for it"
        for name in dict.fromkeys(name for names in _OWN_KEYS.values() for name in names):
            if name not in _OWN_KEYS[self.language]:
                hint = " (a Triton kernel has a `grid`)" if self.is_python else ""
                yield (name,), f"the source is {self.language}{hint}"
        uses = {
            "dtype": "x" in task.signature.inputs,
            "output_dtype": "out" in task.signature.outputs,
            "accumulate": task.is_product,
            "element_rounding": self.operation == "quantize",
            "tensor_scale": self.operation == "quantize" and not task.format.power_of_two_scales,
            "scale_layout": self.operation != "max",
        }
        yield from (((name,), of) for name, used in uses.items() if not used)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        task = self.task
        for (name, *_), why in self.unused():
            if name in self.model_fields_set:
                raise InputError(f"this is not used, since {why}. Remove it.", key=(name,))
        for name in _REQUIRED[self.language]:
            if getattr(self, name) is None:
                raise InputError(f"a {self.language} kernel needs this, and it is missing.", key=(name,))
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
        if task.accumulate in w4a4.CONTRACTS and not task.format.fits_kernels:
            raise InputError(f"{task.format.name} has no such contract. Use any.", key=("accumulate",))
        require_judgeable(task)
        return self


def _require_decode_settings(task: Task) -> None:
    if task.dtype not in SIXTEEN_BITS:
        raise InputError("the activations of gemm-w4a16 are bfloat16 or float16.", key=("dtype",))
    if task.accumulate != "any" and (task.accumulate != "ordered" or not task.format.fits_kernels):
        raise InputError(
            f"gemm-w4a16 in {task.format.name} has no such contract. Use any.", key=("accumulate",)
        )


def read_description(path: Path, sources: Sources | None = None) -> tuple[Description, Document]:
    if path.suffix.lower() in (".cu", ".cuh", ".ptx", ".py"):
        raise InputError(
            "give a YAML file that names this source and its kernel, as examples/kernels shows.",
            where=str(path),
        )
    document, own = read_yaml(path), Sources(path.parent, sources.files if sources else {})
    description = validate(Description, document, own)
    is_python = description.language in ("Python", "Triton")
    files = with_neighbours(description.source.path) if is_python else _with_headers(description)
    if description.language == "Triton":
        files += files_of(description.source.path, {description.entry})
    if description.repack:
        files += with_neighbours(description.repack.path)
    for file in files:
        own.record(file)
    return description, document


def _with_headers(description: Description) -> list[Path]:
    """Return the source, and the headers that it includes, directly or not, except the toolkit's."""
    source = description.source.path
    named = [option.path for option in description.options if isinstance(option, PathText)]
    folders = [source.parent, *filter(Path.is_dir, named), *description.include]
    found = [source, *filter(Path.is_file, named)]
    seen = {file.resolve() for file in found}
    for file in found:
        for name in re.findall(r'#\s*include\s*["<]([^">\n]+)', read_text(file)):
            for header in (folder / name for folder in (file.parent, *folders)):
                if header.is_file() and header.resolve() not in seen:
                    seen.add(header.resolve())
                    found.append(header)
    return found
