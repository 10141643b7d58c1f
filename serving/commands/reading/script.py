"""Follows a script's variables and the files that it writes, and lists its commands. Nothing is run."""

import ast
import itertools
import operator
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hwbed.core.errors import InputError
from hwbed.serving.commands.reading.words import Heredoc, Part, Token, Word, quoted_word, tokens

UNKNOWN = "\ue000"
"""Stands on both sides of the name of what has no value that we can know."""
SECRET = re.compile(r"(?i)(^|[_.])(keys?|token|secret|passw(or)?d|credentials?)($|[_.])|apikey")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL | re.ASCII)
_PARAMETER = re.compile(r"(\w+|[@*])(\[[@*]\])?(?:(:?[-=?+])(.*))?", re.DOTALL)
_SKIPPED = ("then", "else", "do", "{", "}", "!", "export", "local", "readonly", "declare", "$", "%", "❯")
_SEPARATORS = (";", ";;", "&", "&&", "||", "|", "|&", "\n", "(", ")")
_ARITHMETIC = {
    **{ast.Add: operator.add, ast.Sub: operator.sub},
    **{ast.Mult: operator.mul, ast.Div: operator.floordiv},
}
_MOST_CHARACTERS, _MOST_DEPTH = 5_000_000, 8


class Command(NamedTuple):
    words: list[str]
    variables: Mapping[str, str]
    """Those that are set, and that the script itself does not use."""
    files: Mapping[str, str]
    """What the script has written so far."""
    label: str
    """The arm of a `case` that it is in."""
    doubtful: frozenset[str]
    """The variables in it that were set under a condition."""


def unknown_in(value: Any) -> str | None:
    """Return the name of the first thing in a value that we could not know."""
    found = re.search(f"{UNKNOWN}(.*?){UNKNOWN}", value) if isinstance(value, str) else None
    return found[1] if found else None


@dataclass
class _Reader:
    commands: list[Command] = field(default_factory=list)
    values: dict[str, list[str]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    conditional: set[str] = field(default_factory=set)
    doubtful: set[str] = field(default_factory=set)
    label: str = ""
    conditions: int = 0
    characters: int = 0

    def spend(self, characters: int, depth: int) -> None:
        self.characters += characters
        if self.characters > _MOST_CHARACTERS or depth > _MOST_DEPTH:
            raise InputError("this expands to too much. Give only the command that starts the server.")

    def assign(self, name: str, values: list[str], *, appends: bool = False, is_sure: bool = True) -> None:
        if not is_sure and values == ["--headless"]:  # The first host's command describes the server.
            return
        if not is_sure:
            self.conditional.add(name)
        elif not appends:
            self.conditional.discard(name)
        kept = self.values.get(name, []) if appends else []
        self.values[name] = [f"{UNKNOWN}{name}{UNKNOWN}"] if SECRET.search(name) else [*kept, *values]

    def variable(self, text: str, depth: int) -> list[str]:
        if not (found := _PARAMETER.fullmatch(text)):
            name = text if text.startswith("<") else "${...}"
            return [f"{UNKNOWN}{name}{UNKNOWN}"]
        name, _, rule, other = found.groups()
        values = self.values.get(name)
        self.used.add(name)
        self.doubtful |= {name} & self.conditional
        if name in ("@", "*"):
            return []
        has_value = bool(values and any(values))
        if rule in (":+", "+"):
            return [self.joined(quoted_word(other), depth + 1)] if has_value else []
        if not has_value and rule in (":-", "-", ":=", "=") and not SECRET.search(name):
            values = [self.joined(quoted_word(other.strip("\"'")), depth + 1)]
            if "=" in rule:
                self.assign(name, values)
        return [f"{UNKNOWN}{name}{UNKNOWN}"] if values is None else values

    def number(self, node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return int(_ARITHMETIC[type(node.op)](self.number(node.left), self.number(node.right)))
        return int(self.variable(node.id, 0)[0] if isinstance(node, ast.Name) else ast.unparse(node))

    def output(self, text: str) -> list[str]:
        """Only arithmetic is worked out. `$(NAME)` is how Kubernetes writes a variable."""
        if text in self.values:
            return self.variable(text, 0)
        if re.fullmatch(r"\([\w\s$(){}+*/-]{1,200}\)", text):
            try:
                return [str(self.number(ast.parse(re.sub(r"[${}]", "", text), mode="eval").body))]
            except (SyntaxError, ValueError, LookupError, ZeroDivisionError):
                pass
        return [] if text.lstrip().startswith("#") else [f"{UNKNOWN}$(...){UNKNOWN}"]

    def expanded(self, part: Part, depth: int) -> list[str]:
        if part.kind == "text":
            return [part.text]
        self.spend(0, depth)
        values = self.variable(part.text, depth) if part.kind == "variable" else self.output(part.text)
        self.spend(sum(len(value) + 1 for value in values), depth)
        return values

    def joined(self, word: Word, depth: int) -> str:
        return "".join(" ".join(self.expanded(part, depth)) for part in word)

    def fields(self, word: Word, depth: int) -> list[str]:
        """An expansion outside quotes is split at spaces, and an array gives a word for each item."""
        found: list[str] = []
        for part in word:
            values = self.expanded(part, depth)
            if part.kind != "text" and not part.quoted:
                values = [piece for value in values for piece in value.split()]
            if found and values:
                found[-1] += values[0]
                values = values[1:]
            found += values
        return [] if found == [""] and any(part.kind != "text" for part in word) else found

    def simple(self, own: list[Token], depth: int, *, is_sure: bool) -> None:
        """Take in one command, with the assignments before it and its redirections."""
        words, body, target, appends = list[str](), None, None, False
        self.doubtful, rest = set(), iter(own)
        for token in rest:
            if isinstance(token, Heredoc):
                body = self.joined(token.body, depth)
            elif isinstance(token, str):
                following = next(rest, ())
                if token in (">", ">>") and type(following) is tuple:
                    target, appends = self.joined(following, depth), token == ">>"
            elif not words and _literal(token) in _SKIPPED:
                continue
            elif not words and _ASSIGNMENT.match(token[0].text) and token[0].kind == "text":
                name, plus, value = _ASSIGNMENT.findall(self.joined(token, depth))[0]
                before = " ".join(self.values.get(name, [])) if plus else ""
                self.assign(name, [before + value], is_sure=is_sure)
            else:
                words += self.fields(token, depth)
        if words[:1] == ["tee"] and len(words) > 1:
            target = words[-1]
        if words[:1] in (["echo"], ["printf"]):
            body = " ".join(word for word in words[1:] if word != "-e").replace("\\n", "\n") + "\n"
        if target and body is not None:
            self.files = self.files | {target: (self.files.get(target, "") if appends else "") + body}
            self.spend(len(self.files) + len(self.files[target]), depth)
        elif words and words[0] not in ("echo", "printf"):
            self.record(words, depth)

    def record(self, words: list[str], depth: int) -> None:
        for before, word in itertools.pairwise(words):
            is_passed = before in ("-e", "--env", "env") or word.startswith("--env=")
            if is_passed and (found := _ASSIGNMENT.match(word.removeprefix("--env="))):
                self.assign(found[1], [found[3]])
        for at, word in enumerate(words[1:-1], 1):
            if re.fullmatch(r"-[a-z]*c", word) and any(
                re.search(r"(^|[/=])(ba|z)?sh$", it) for it in words[:at]
            ):
                self.record(words[:at], depth)  # It may name the image.
                self.read(words[at + 1], depth + 1)
                return
        if words[0] in ("ssh", "tmux", "screen") and (quoted := [it for it in words if " " in it]):
            self.read(quoted[-1], depth + 1)
            return
        if words[0] == "eval":
            self.read(" ".join(words[1:]), depth + 1)
            return
        self.spend(len(self.values), depth)
        variables = {name: " ".join(values) for name, values in self.values.items() if name not in self.used}
        self.commands.append(Command(words, variables, self.files, self.label, frozenset(self.doubtful)))

    def read(self, text: str, depth: int) -> None:
        self.spend(len(text), depth)
        follows_a_test = False
        for own, array, ending in _statements(tokens(text)):
            first = _literal(own[0]) if own else ""
            self.conditions = max(self.conditions + (first == "if") - (first == "fi"), 0)
            is_sure = not (self.conditions or follows_a_test)
            if array is not None:
                items = [item for word in array for item in self.fields(word, depth)]
                name = _literal(own[-1])
                self.assign(name.rstrip("+="), items, appends=name.endswith("+="), is_sure=is_sure)
            elif ending == ")" and len(own) == 1:
                self.label = first
            else:
                self.simple(own, depth, is_sure=is_sure)
            self.label = "" if ending == ";;" else self.label
            follows_a_test = first in ("[", "[[", "test") and ending in ("&&", "||")


def _literal(token: Token) -> str:
    return "".join(part.text for part in token) if type(token) is tuple else ""


def _statements(found: list[Token]) -> Iterator[tuple[list[Token], list[Word] | None, str]]:
    """Yield each command's tokens, the items if it sets an array, and the operator that ends it."""
    own: list[Token] = []
    numbered = iter(enumerate(found))
    for at, token in numbered:
        if token == "(" and own and re.fullmatch(r"\w+\+?=", _literal(own[-1])):
            items = []
            for _, item in numbered:
                if item == ")":
                    break
                items += [item] if type(item) is tuple else []
            yield own, items, ";"
            own = []
        elif token == "\n" and own and _goes_on(found, at):
            continue
        elif isinstance(token, str) and token in _SEPARATORS:
            yield own, None, token
            own = []
        else:
            own.append(token)
    yield own, None, "\n"


def _goes_on(found: list[Token], at: int) -> bool:
    """A line that starts with a flag belongs to the command above, even if that lost its backslash."""
    following = next((token for token in found[at : at + 5] if token != "\n"), "")
    return re.match(r"--?[A-Za-z]", _literal(following)) is not None


def commands_of(text: str) -> list[Command]:
    reader = _Reader()
    reader.read(text, 0)
    return reader.commands


def as_shell(words: list[str]) -> str:
    """Quote words so that they stay whole, and variables within them still expand."""
    pieces = (re.split(r"(\$\(\w+\)|\$\{[^{}\"]*\}|\$\w+)", word) for word in words)
    return " ".join(
        "".join(f'"{piece}"' if at % 2 else shlex.quote(piece) for at, piece in enumerate(each))
        for each in pieces
    )
