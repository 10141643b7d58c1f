"""PTX text as data: kernels, their variables, and instructions that know their CUDA source line."""

import contextlib
import itertools
import math
import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from hwbed.core.errors import InputError
from hwbed.emu.ptx.literals import number

MOST_STATEMENTS = 500_000
"""Of a kernel with its calls inlined. Each register that it declares counts as one."""
MOST_NESTED_CALLS = 100
ON_A_GPU = "Run this kernel on a GPU, with --backend cuda."

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_NEEDLESS_SPACE = re.compile(r"(?<=[-+@!<(\[]) | (?=[+:<>()\[\]])")
_FUNCTION = re.compile(r"\.(entry|func)\b ?(?:\(([^()]*)\) ?)?([\w$]++)(?:\(([^()]*)\))?([^{;]*+)([{;]|\Z)")
_POSITION = r"\d+ \d+ \d+"
_LOC = rf"\.loc {_POSITION}(?: ?, ?function_name [\w$+]+ ?, ?inlined_at {_POSITION})?"
_STATEMENT = re.compile(rf" ?([{{}}]|{_LOC}|[\w$]++:(?!:)|[^;]*+(?:;|\Z))")
_VARIABLE = re.compile(
    r"\.(param|shared|local|const|global) (?:\.align \w+ )?(?:\.v(\d) )?\.(\w+) "
    r"(?:\.[\w:]+ (?:\d+ )?)*([\w$]+)((?:\[\w*\])*) ?(?:=([^;]*))?"
)
_OPERAND = re.compile(r"\{[^}]*\}|\([^()]*\)(?=\s*(?:,|$))|\[[^\]]*\]|[^,\s][^,]*")
_ADDRESS = re.compile(r"\[\s*([^\s+\]-]+)\s*\+?\s*([^\]]*)\]")
_SUM = re.compile(r"([\w$]+)\+(.+)")


class Register(NamedTuple):
    name: str
    bytes: int


class Negated(NamedTuple):
    predicate: Register


class Address(NamedTuple):
    base: Any
    offset: int


@dataclass(eq=False)
class Label:
    index: int = -1
    targets: "list[Label]" = field(default_factory=list)
    """Of a jump table."""


@dataclass(frozen=True, eq=False)
class Variable:
    symbol: str
    space: str
    """global, const, shared, local or param. A called function's parameters are local."""
    type: str
    bytes: int | None
    """None for dynamic shared memory."""
    initial: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The name in the source, which ends a mangled symbol."""
        if self.symbol.startswith("_ZN"):  # It is in namespaces, and each name follows its length.
            rest = self.symbol[3:]
            while part := re.match(r"L?(\d+)(.*)", rest):
                name, rest = part[2][: int(part[1])], part[2][int(part[1]) :]
                if rest == "E":
                    return name
        for length in re.finditer(r"(?=E(\d+)([A-Za-z_]\w*))", self.symbol):
            if re.fullmatch(r"E?(_+\d+_?)?", length[2][int(length[1]) :]):
                return length[2][: int(length[1])]
        return self.symbol


Operand = Any
"""A Register, Negated, Address, Label or Variable; a number; a list of operands; a special register's or
function's name; or None, for a result that is dropped."""


class Instruction(NamedTuple):
    opcode: str
    operands: list[Operand]
    guard: Register | Negated | None
    place: str
    """The source line, then those of the calls that it was inlined through."""


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    parameters: list[Variable]
    instructions: list[Instruction]
    most_threads: int
    required_block: tuple[int, ...] | None = None


def type_bytes(name: str) -> int:
    """Return the size of a type, such as u8, bf16x2 or pred."""
    found = re.fullmatch(r"[a-z]+(\d+)(?:x(\d))?", name)
    return int(found[1]) * int(found[2] or 1) // 8 if found else 1


@contextlib.contextmanager
def _reading(text: str, place: str = "") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, LookupError, OverflowError, RecursionError):
        shown = text if len(text) <= 200 else f"{text[:200]}..."
        raise InputError(f"the interpreter cannot read the PTX `{shown}`. {ON_A_GPU}", where=place) from None


def _variable(found: re.Match[str], space: str = "") -> Variable:
    declared_space, lanes, kind, symbol, dimensions, initial = found.groups()
    values = tuple(re.findall(r"[^\s,{}]+", initial or ""))
    with _reading(found[0]):
        lengths = [int(number(each)) for each in re.findall(r"\w+", dimensions)]
        size = type_bytes(kind) * int(lanes or 1) * math.prod(lengths)
    if "[]" in dimensions:  # Its initial values give its length, unless it is dynamic.
        return Variable(symbol, space or declared_space, kind, type_bytes(kind) * len(values) or None, values)
    return Variable(symbol, space or declared_space, kind, size, values)


class _Function(NamedTuple):
    parameters: list[Variable]
    """Its results come first."""
    attributes: str
    body: str


class Module:
    def __init__(self, text: str, toolkit: str | None) -> None:
        """`toolkit` is the folder of CUDA's own headers, whose lines a user does not know."""
        text = _COMMENT.sub(lambda found: found[1] or " ", text)
        files = re.findall(r'\.file\s+(\d+)\s*"([^"]*)"', text)
        # One layout for the patterns to match, and no strings, which may hold any punctuation.
        text = _NEEDLESS_SPACE.sub("", " ".join(re.sub(r'"[^"\n]*"', " ", text).split()))
        self.files = {
            index: PurePath(path).name
            for index, path in files
            if not (toolkit and PurePath(path).is_relative_to(toolkit))
        }
        self.functions: dict[str, _Function] = {}
        self.entries: list[str] = []
        self._kernels: dict[str, Kernel] = {}
        outside, position = "", 0
        while found := _FUNCTION.search(text, position):
            kind, results, name, parameters, attributes, opening = found.groups("")
            outside += text[position : found.start()]
            position = _closing(text, found.end()) if opening == "{" else found.end()
            if opening == "{":
                declared = [_variable(each) for each in _VARIABLE.finditer(f"{results},{parameters}")]
                self.functions[name] = _Function(declared, attributes, text[found.end() : position - 1])
                if kind == "entry":
                    self.entries.append(name)
        self.variables = {each[4]: _variable(each) for each in _VARIABLE.finditer(outside + text[position:])}

    def kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            parameters, attributes, _ = self.functions[name]
            bound = re.search(r"\.(max|req)ntid\s+([\d,\s]+)", attributes)
            with _reading(attributes):
                shape = (*map(int, bound[2].split(",")), 1, 1)[:3] if bound else (1024, 1, 1)
            required, reader = shape if bound and bound[1] == "req" else None, _Reader(self)
            reader.read((name,), parameters, None, "")
            self._kernels[name] = Kernel(name, parameters, reader.instructions, math.prod(shape), required)
        return self._kernels[name]


def _closing(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    raise InputError("the PTX ends inside a function.")


class _Reader:
    """Turns a kernel into one flat list. Scoped names become distinct, and calls are inlined."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.instructions: list[Instruction] = []
        self._serial, self._size = itertools.count(), 0

    def read(self, calls: tuple[str, ...], arguments: list[Variable], end: Label | None, caller: str) -> None:
        parameters, _, body = self.module.functions[calls[-1]]
        statements = [found[1].rstrip(";").strip() for found in _STATEMENT.finditer(body)]
        self._count(len(statements))
        with _reading(calls[-1], caller):
            labels = _labels_by_scope(statements)
            named = {formal.symbol: actual for formal, actual in zip(parameters, arguments, strict=True)}
        scope: ChainMap[str, Any] = ChainMap(next(labels), named, self.module.variables)
        places: dict[str, str] = {}
        place, label = caller, Label()
        for text in filter(None, statements):
            with _reading(text, place):
                if text in ("{", "}"):
                    scope = scope.new_child(next(labels)) if text == "{" else scope.parents
                elif text.endswith(":"):
                    label = _label(scope, text[:-1])
                    label.index = len(self.instructions)
                elif text.startswith(".loc "):
                    place = self._place(text, places, caller) or place
                elif text.startswith(".branchtargets"):
                    label.targets = [_label(scope, name) for name in re.findall(r"[\w$]+", text)[1:]]
                elif text.startswith("."):
                    scope.update(self._declared(text))
                else:
                    self._add(_instruction(text, scope, place), calls, end)
        self.instructions.append(Instruction("bra" if end else "exit", [end] if end else [], None, place))

    def _count(self, more: int) -> None:
        self._size += more
        if self._size > MOST_STATEMENTS:
            size = f"over {MOST_STATEMENTS:,} statements and registers once its calls are inlined"
            raise InputError(f"the kernel has {size}, which is the interpreter's limit. {ON_A_GPU}")

    def _add(self, instruction: Instruction, calls: tuple[str, ...], end: Label | None) -> None:
        opcode, operands, guard, place = instruction
        name = next((each for each in operands if isinstance(each, str)), "")
        if opcode.startswith("call") and name in self.module.functions and name not in calls and not guard:
            if len(calls) > MOST_NESTED_CALLS:
                limit = f"calls nest over {MOST_NESTED_CALLS} deep, which is the interpreter's limit"
                raise InputError(f"{limit}. {ON_A_GPU}")
            after = Label()
            arguments = [each for group in operands if isinstance(group, list) for each in group]
            self.read((*calls, name), arguments, after, place)
            after.index = len(self.instructions)
        elif opcode.split(".")[0] == "ret":
            self.instructions.append(
                Instruction("bra" if end else "exit", [end] if end else [], guard, place)
            )
        else:
            self.instructions.append(instruction)

    def _place(self, text: str, places: dict[str, str], caller: str) -> str:
        here, *inlined_at = re.findall(rf"\b{_POSITION}\b", text)
        file, line, _ = here.split()
        outer = places.get(inlined_at[0], "") if inlined_at else caller
        own = f"{self.module.files[file]}, line {line}" if file in self.module.files and line != "0" else ""
        places[here] = ", called from ".join(filter(None, (own, outer)))
        return places[here]

    def _declared(self, text: str) -> dict[str, Register | Variable]:
        if found := _VARIABLE.search(text):
            return {found[4]: _variable(found, "local" if found[1] == "param" else "")}
        if not (found := re.match(r"\.reg\s*\.(?!v\d)(\w+)\s+(.*)", text, re.DOTALL)):
            return {}
        names = []
        for stem, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", found[2]):
            self._count(int(count or 1))
            names += [f"{stem}{index}" for index in range(int(count))] if count else [stem]
        serial, size = next(self._serial), type_bytes(found[1])
        return {name: Register(f"{name}/{serial}", size) for name in names}


def _labels_by_scope(statements: list[str]) -> Iterator[dict[str, Any]]:
    """Yield each scope's labels, in the order that the scopes open. A jump may come before its label."""
    opened: list[dict[str, Any]] = [{}]
    stack = opened[:]
    for text in statements:
        if text == "{":
            opened.append({})
            stack.append(opened[-1])
        elif text == "}":
            stack.pop()
            if not stack:
                raise ValueError(text)
        elif text.endswith(":"):
            stack[-1][text[:-1]] = Label()
    return iter(opened)


def _label(scope: ChainMap[str, Any], name: str) -> Label:
    if not isinstance(label := scope[name], Label):
        raise ValueError(name)
    return label


def _instruction(text: str, scope: ChainMap[str, Any], place: str) -> Instruction:
    found = re.match(r"(?:@(\S+)\s+)?([\w.:]+)(.*)", text, re.DOTALL)
    if found is None:
        raise ValueError(text)
    guard = _operand(found[1], scope) if found[1] else None
    return Instruction(found[2], _operands(found[3], scope), guard, place)


def _operands(text: str, scope: ChainMap[str, Any]) -> list[Operand]:
    return [_operand(each.strip(), scope) for each in _OPERAND.findall(text)]


def _operand(text: str, scope: ChainMap[str, Any]) -> Operand:
    if (known := scope.get(text)) is not None or text == "_":
        return known
    with contextlib.suppress(ValueError):
        return 32 if text == "WARP_SZ" else number(text)
    if text[0] in "{(":
        inside = _operands(text[1:-1], scope)
        return inside[0] if text[0] == "{" and len(inside) == 1 else inside
    if "|" in text:
        return _operands(text.replace("|", ","), scope)
    if text[0] == "!":
        return Negated(scope[text[1:]])
    with contextlib.suppress(ValueError):
        if found := _ADDRESS.fullmatch(text) or _SUM.fullmatch(text):
            return Address(_operand(found[1], scope), number(found[2].replace(" ", "") or "0"))
    return text
