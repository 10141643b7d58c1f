"""Takes from a source file and its headers only the declarations that one kernel needs.

NVRTC compiles no host code, and a framework's headers may not be installed. So a declaration stays only if
the kernel names it, directly or not. That is judged by names alone, so all overloads and specializations
of a name stay together. The rest become blanks: lines keep their numbers, and NVRTC still decides each `#if`.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from hwbed.core.io.files import read_text
from hwbed.emu.cuda.declarations import Declaration, Macros, declarations
from hwbed.emu.cuda.tokens import NAME, Include, Lexed, Token, lex

_FOR_DEVICE = re.compile(r"__device__|__global__|constexpr|consteval|\w*DEVICE\w*")
_TOOLKIT_NAMESPACES = {"std", "cuda", "nv", "nvcuda", "wmma", "cooperative_groups", "cub", "thrust"}
_TOOLKIT_MACROS = re.compile(r"_.*|CUDA(RT)?_VERSION|true|false|and|or|not")
_USED_UNNAMED = ("tuple_size", "tuple_element")
# A framework's headers bring these with them, so a file that includes one need not ask for them.
_IMPLIED = {
    r"__half2?|half2?|__\w*2half\w*": ["cuda_fp16.h"],
    r"(__)?nv_bfloat162?|__\w*2bfloat16\w*": ["cuda_bf16.h"],
    r"__nv_fp8\w*": ["cuda_fp8.h"],
    r"std": ["type_traits", "limits", "utility", "algorithm"],
}


@dataclass(frozen=True)
class DeviceCode:
    text: str
    headers: dict[str, str]
    """By the names under which the texts now include them."""
    missing: list[str]
    """Headers that were not found, and were left out."""
    unset: list[str]
    """Macros that the kernel's code tests and nothing defines. A missing header might have."""


@dataclass(eq=False)
class _File:
    path: Path
    text: str
    lexed: Lexed
    headers: dict[Include, Path] = field(default_factory=dict)
    declared: list[Declaration] = field(default_factory=list)


def device_code(
    path: Path, folders: Sequence[Path], given: set[str], is_provided: Callable[[str], bool]
) -> DeviceCode:
    """`given` has the words of the kernel's name and the options. `is_provided` knows NVRTC's headers."""
    files = _read(path, folders, is_provided)
    needs = _Needs(list(files.values()), given)
    names = {file: f"hwbed-{index}" for index, file in enumerate(files)}
    texts, missing = {}, []
    for file in files.values():
        edits = [(token.start, token.end, "") for token in needs.unneeded(file)]
        for include in file.lexed.includes:
            header, library = file.headers.get(include), include.name.partition("/")[0]
            if any(_holds(each, include) for each in file.declared):  # It is a part of that declaration.
                line = f'#include "{header.as_posix()}"' if header else f"#include <{include.name}>"
            elif header:
                line = f'#include "{names[header]}"'
            elif is_provided(include.name):
                is_unused = library in ("cub", "thrust") and library not in needs.words
                line = "" if is_unused else f"#include <{include.name}>"
            else:
                line = ""
                missing += [include.name] if "." in include.name else []
            edits.append((include.start, include.end, line))
        place = json.dumps(file.path.as_posix(), ensure_ascii=False)
        texts[names[file.path]] = f"#line 1 {place}\n{_edited(file.text, edits)}\n"
    implied = ["cstdint"]
    for pattern, headers in _IMPLIED.items():
        implied += headers if any(re.fullmatch(pattern, word) for word in needs.words) else []
    text = "".join(f"#include <{name}>\n" for name in implied) + '#include "hwbed-0"\n'
    return DeviceCode(text, texts, list(dict.fromkeys(missing)), needs.unset())


def _read(path: Path, folders: Sequence[Path], is_provided: Callable[[str], bool]) -> dict[Path, _File]:
    files, waiting = dict[Path, _File](), [path.resolve()]
    while waiting:
        if (path := waiting.pop(0)) in files:
            continue
        text = read_text(path).replace("\r\n", "\n")
        files[path] = file = _File(path, text, lex(text))
        for include in file.lexed.includes:
            near = [path.parent] if include.is_quoted else []
            searched = near if is_provided(include.name) else [*near, *folders]
            if header := next(filter(Path.is_file, (folder / include.name for folder in searched)), None):
                file.headers[include] = header.resolve()
        waiting += file.headers.values()
    return files


def _holds(declaration: Declaration, include: Include) -> bool:
    return declaration.tokens[0].start < include.start < declaration.tokens[-1].start


def _edited(text: str, edits: list[tuple[int, int, str]]) -> str:
    pieces, at = [], 0
    for start, end, new in sorted(edits):
        pieces += [text[at:start], new, "\n" * text.count("\n", start, end)]
        at = end
    return "".join(pieces) + text[at:]


class _Needs:
    """The declarations that the given words lead to."""

    def __init__(self, files: list[_File], given: set[str]) -> None:
        self._given, self._files = given, {file.path: file for file in files}
        self._macros = Macros(macro for file in files for macro in file.lexed.macros)
        for file in files:
            file.declared = declarations(file.lexed.tokens, self._macros)
        everything = [(file, each) for file in files for each in file.declared]
        self._known = _TOOLKIT_NAMESPACES.union(self._macros.by_name, *(each.names for _, each in everything))
        self._classes = {name for _, each in everything if each.kind == "class" for name in each.names}
        operands = (found for file in files for found in re.findall(r"decltype\s*\(([^;{]*)", file.text))
        self._in_decltype = set(NAME.findall(" ".join(operands)))
        self.words = self._macros.expanded([*given, *_USED_UNNAMED])
        self._kept, self._conditions = set[Declaration](), set[str]()
        waiting = [(file, each) for file, each in everything if self._can_stay(each)]
        while needed := [(file, each) for file, each in waiting if self._is_needed(each)]:
            for file, each in needed:
                self._keep(file, each)
            waiting = [(file, each) for file, each in waiting if each not in self._kept]

    def unneeded(self, file: _File) -> Iterator[Token]:
        for each in file.declared:
            if each.kind != "namespace":
                yield from self._host_members(each) if each in self._kept else each.tokens

    def unset(self) -> list[str]:
        used = (macro for word in self.words for macro in self._macros.by_name.get(word, ()))
        tested = self._conditions.union(*(macro.conditions for macro in used))
        unknown = tested - self._macros.by_name.keys() - self._given
        return sorted(name for name in unknown if not _TOOLKIT_MACROS.fullmatch(name))

    def _keep(self, file: _File, declaration: Declaration) -> None:
        self._kept.add(declaration)
        tokens = set(declaration.tokens).difference(self._host_members(declaration))
        for include, header in file.headers.items():
            if _holds(declaration, include):
                tokens.update(self._files[header].lexed.tokens)
        self.words |= self._macros.expanded(token.text for token in tokens)
        self._conditions.update(*(token.conditions for token in tokens))

    def _is_needed(self, declaration: Declaration) -> bool:
        """Operators, what macros make and `using namespace` have no name that a user of them would say."""
        head = declaration.head
        if declaration.names:
            return not declaration.names.isdisjoint(self.words)
        if "operator" in head:  # It cannot apply unless the kernel has the classes that it takes.
            parameters = {word for before, word in pairwise(head) if before in ("class", "typename")}
            return self._classes.intersection(head) - parameters <= self.words
        if declaration.kind == "macro" and head[2:] and not self._may_change_meanings(head):
            return any(NAME.fullmatch(word) for word in self.words.intersection(head[2:]))
        return True

    def _may_change_meanings(self, macro_use: Sequence[str]) -> bool:
        """Whether it may open or close a namespace, or add an overload or a specialization."""
        words = self._macros.expanded(macro_use)
        is_unpaired = ("{" in words) != ("}" in words)
        return is_unpaired or bool(words & {"namespace", "template"}) or self._is_for_device(macro_use)

    def _can_stay(self, declaration: Declaration) -> bool:
        head = declaration.head
        if declaration.kind == "namespace" or not head or head[0] == "static_assert":
            return False
        if head[:2] == ["using", "namespace"]:
            return head[-1] in self._known
        if head[:2] == ["extern", "template"] or (head[0] == "template" and head[1:2] != ["<"]):
            return False  # Naming the kernel instantiates all that it needs.
        if declaration.kind == "macro":
            makes_types = self._macros.expanded(head) & {"struct", "class", "enum", "using", "typedef"}
            return head[0] in self._macros.by_name and (bool(makes_types) or self._may_change_meanings(head))
        return not self._is_host_code(declaration)

    def _is_for_device(self, head: Sequence[str]) -> bool:
        return any(map(_FOR_DEVICE.fullmatch, self._macros.expanded(head)))

    def _is_host_code(self, declaration: Declaration) -> bool:
        """Host functions are, and so are overloads for a missing header's types, such as `at::Half`."""
        head = declaration.head
        if declaration.kind == "function" and not self._is_for_device(head):
            is_for_decltype = declaration.tokens[-1].text == ";" and declaration.names & self._in_decltype
            if not is_for_decltype:
                return head[-1] not in ("default", "delete") and "virtual" not in head
        if declaration.kind not in ("function", "class") or "__global__" in head:
            return False
        triples = list(zip(["", *head], head, [*head[1:], ""], strict=False))
        scopes = {word for before, word, after in triples if after == "::" and before != "::"}
        own = {word for _, word, after in triples if after != "::"}  # Template parameters are among these.
        keywords = {"const", "typename", "public", "struct", "inline", "static", "constexpr"}
        return any(NAME.fullmatch(word) and word[0] != "_" for word in scopes - own - keywords - self._known)

    def _host_members(self, declaration: Declaration) -> Iterator[Token]:
        for member in declaration.members:
            is_unknown = member.kind == "macro" and member.head[0] not in {*self._known, *self._given}
            if is_unknown or (member.kind == "function" and self._is_host_function(member)):
                yield from member.tokens
            else:
                yield from self._host_members(member)

    def _is_host_function(self, member: Declaration) -> bool:
        """A member's head may name its class's template parameters, so only its markers count."""
        return not self._is_for_device(member.head) and self._is_host_code(member)
