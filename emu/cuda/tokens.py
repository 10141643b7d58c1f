"""C++ source as tokens and directives, with every branch of its `#if`s still in it."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

NAME = re.compile(r"[A-Za-z_]\w*")
OPENING, CLOSING = ("(", "[", "{"), (")", "]", "}")

_COMMENT = r"//(?:\\\n|[^\n])*|/\*.*?\*/"
_STRING = r'"(?:\\.|[^"\\\n])*"'
_PIECE = re.compile(
    rf"{_COMMENT}|(?P<directive>#(?:{_STRING}|{_COMMENT}|\\\n|[^\n])*)"
    rf"""|(?P<token>\w*R"(?P<fence>\w*)\(.*?\)(?P=fence)"|{_STRING}|'(?:\\.|[^'\\\n])*'"""
    r"|\d[\w.']*|\w+|::|<<|->|[<>=!]=|\S)",
    re.DOTALL,
)


class Token(NamedTuple):
    text: str
    start: int
    end: int
    conditions: frozenset[str]
    """The macros that the `#if`s around it test."""


class Include(NamedTuple):
    name: str
    is_quoted: bool
    start: int
    end: int


class Macro(NamedTuple):
    name: str
    takes_arguments: bool
    words: frozenset[str]
    """The tokens of its body."""
    conditions: frozenset[str]


@dataclass
class _Conditional:
    tested: frozenset[str]
    branches: list[int]
    """Each branch's first token."""


@dataclass
class Lexed:
    tokens: list[Token] = field(default_factory=list)
    includes: list[Include] = field(default_factory=list)
    macros: list[Macro] = field(default_factory=list)


def lex(text: str) -> Lexed:
    found, open_ifs = Lexed(), list[_Conditional]()
    for piece in _PIECE.finditer(text):
        tested = open_ifs[-1].tested if open_ifs else frozenset[str]()
        if piece["token"]:
            found.tokens.append(Token(piece["token"], *piece.span(), tested))
        if not piece["directive"]:
            continue
        line = re.sub(rf"({_STRING})|{_COMMENT}|\\\n", r"\1 ", piece[0][1:], flags=re.DOTALL).strip()
        kind, *names = NAME.findall(re.sub(r"\b\d\w*|__has_\w+\s*\(.*?\)|\bdefined\b", "", line)) or [""]
        if header := re.match(r'include\s*(["<])([^">]+)', line):
            found.includes.append(Include(header[2], header[1] == '"', *piece.span()))
        elif macro := re.match(r"define\s+(\w+)(\([^)]*\))?(.*)", line, re.DOTALL):
            words = frozenset(re.findall(r"\w+|\S", re.sub(_STRING, "", macro[3])))
            found.macros.append(Macro(macro[1], bool(macro[2]), words, tested))
        elif kind == "pragma" and names[:1] == ["unroll"]:  # It belongs to its function, and goes with it.
            found.tokens.append(Token("#", *piece.span(), tested))
        elif kind.startswith("if"):
            open_ifs.append(_Conditional(tested.union(names), [len(found.tokens)]))
        elif kind.startswith("el") and open_ifs:
            open_ifs[-1].tested |= frozenset(names)
            open_ifs[-1].branches.append(len(found.tokens))
        elif kind == "endif" and open_ifs:
            _count_brackets_once(found.tokens, open_ifs.pop().branches)
    return found


def _count_brackets_once(tokens: list[Token], branches: list[int]) -> None:
    """Two branches may each open the same function. The brackets of the first one stand for all."""
    if len(branches) == 1:
        return
    spans = map(range, branches, [*branches[1:], len(tokens)])
    unpaired = [found for span in spans if (found := _unpaired(tokens, span))]
    for indices in unpaired[1:]:
        for index in indices:
            tokens[index] = tokens[index]._replace(text="")


def _unpaired(tokens: list[Token], span: range) -> list[int]:
    found: list[int] = []
    for index in span:
        if tokens[index].text in CLOSING and found and tokens[found[-1]].text in OPENING:
            found.pop()
        elif tokens[index].text in OPENING + CLOSING:
            found.append(index)
    return found
