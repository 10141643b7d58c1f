"""Splits shell text into words and operators, as bash would, but runs nothing.

It forgives what pasting does: spaces or a comment after a line's backslash, and apostrophes in prose.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from hwbed.core.errors import InputError

_CONTINUATION = re.compile(r"\\[ \t]*(?:#[^\n]*)?(?:\n|\Z)")
_OPERATOR = re.compile(r"\d?<<<|<<-?|\d?>&|&>>?|\d?>>?|<|&&|\|\||\|&|;;|[;&|()\n]")
_PLAIN = re.compile(r"[^\s\\'\"$`;&|()<>{]+")
_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*#?!$]", re.ASCII)
_PLACEHOLDER = re.compile(r"<[A-Za-z][\w./ -]{0,60}>")
_BARE_JSON = re.compile(r'\{\s*"')
_HEREDOC = re.compile(r"""[ \t]*(['"]?)\\?(\w+)\1""")
_CLOSERS = {"(": ")", "{": "}"}


class Part(NamedTuple):
    """A stretch of a word."""

    kind: Literal["text", "variable", "command"]
    text: str
    """For an expansion, what is within its brackets."""
    quoted: bool = False


Word = tuple[Part, ...]


class Heredoc(NamedTuple):
    body: Word


Token = str | Word | Heredoc
"""A string is an operator."""


class _Lexer:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def unclosed(self, mark: str, start: int) -> InputError:
        line = self.text.count("\n", 0, start) + 1
        return InputError(f"the {mark} on line {line} is never closed. Was the command cut off?")

    def until(self, mark: str) -> str:
        """Return what lies between the mark here and the next."""
        start, end = self.at, self.text.find(mark, self.at + 1)
        if end < 0:
            raise self.unclosed(mark, start)
        self.at = end + 1
        return self.text[start + 1 : end]

    def bracketed(self) -> str:
        start, opener, depth = self.at, self.text[self.at], 0
        for at in range(start, len(self.text)):
            depth += (self.text[at] == opener) - (self.text[at] == _CLOSERS[opener])
            if not depth:
                self.at = at + 1
                return self.text[start + 1 : at]
        raise self.unclosed(opener, start)

    def expansion(self, *, quoted: bool) -> Part:
        if self.text[self.at] == "`":
            return Part("command", self.until("`"), quoted)
        self.at += 1
        if self.text.startswith(("(", "{"), self.at):
            is_command = self.text[self.at] == "("
            return Part("command" if is_command else "variable", self.bracketed(), quoted)
        name = self.take(_NAME)
        return Part("variable", name[0], quoted) if name else Part("text", "$", quoted)

    def within_quotes(self, closer: str) -> Iterator[Part]:
        """With no closer, read to the end of the text."""
        start = self.at
        yield Part("text", "", True)
        while self.at < len(self.text):
            char, pair = self.text[self.at], self.text[self.at : self.at + 2]
            if char == closer:
                self.at += 1
                return
            if char in "$`":
                yield self.expansion(quoted=True)
            elif pair in ("\\$", "\\`", "\\\\", f"\\{closer or '$'}", "\\\n"):
                self.at += 2
                yield Part("text", pair[1].strip("\n"), True)
            else:
                self.at += 1
                yield Part("text", char, True)
        if closer:
            raise self.unclosed(closer, start)

    def parts(self) -> Iterator[Part]:
        text = self.text
        while self.at < len(text):
            char = text[self.at]
            if found := self.take(_PLAIN):
                yield Part("text", found[0])
            elif found := self.take(_PLACEHOLDER):
                yield Part("variable", found[0], True)
            elif char == "{" and _BARE_JSON.match(text, self.at):
                yield Part("text", f"{{{self.bracketed()}}}", True)
            elif char == "{" or (
                char == "'" and re.fullmatch(r"[a-zA-Z]'[a-z]", text[self.at - 1 : self.at + 2])
            ):
                self.at += 1
                yield Part("text", char)
            elif char == "'":
                yield Part("text", self.until("'"), True)
            elif char == '"':
                self.at += 1
                yield from self.within_quotes('"')
            elif char in "$`":
                yield self.expansion(quoted=False)
            elif char == "\\" and not _CONTINUATION.match(text, self.at):
                self.at += 2
                is_joined_line = text.startswith((" --", " -", "  "), self.at - 1)
                if is_joined_line:  # Some pages and YAML's folding lose the line break after a backslash.
                    return
                yield Part("text", text[self.at - 1], True)
            else:
                return

    def heredoc(self) -> Heredoc:
        """Cut the body out of the text, so that the rest of this line is read next."""
        head = self.take(_HEREDOC)
        start = self.text.find("\n", self.at) + 1
        if not head or not start:
            return Heredoc(())
        end = re.compile(rf"^[ \t]*{head[2]}[ \t]*$", re.MULTILINE).search(self.text, start)
        body = self.text[start : end.start() if end else None]
        self.text = self.text[:start] + "\n" * body.count("\n") + (self.text[end.end() :] if end else "")
        return Heredoc((Part("text", body, True),) if head[1] else quoted_word(body))

    def tokens(self) -> Iterator[Token]:
        while self.at < len(self.text):
            char = self.text[self.at]
            if self.take(_CONTINUATION):
                continue
            if char != "\n" and char.isspace():
                self.at += 1
            elif char == "#":
                end = self.text.find("\n", self.at)
                self.at = len(self.text) if end < 0 else end
            elif not _PLACEHOLDER.match(self.text, self.at) and (operator := self.take(_OPERATOR)):
                yield self.heredoc() if operator[0] in ("<<", "<<-") else operator[0]
            elif word := tuple(self.parts()):
                yield word


def tokens(text: str) -> list[Token]:
    return list(_Lexer(text).tokens())


def quoted_word(text: str) -> Word:
    """Read text as if it stood in double quotes."""
    return tuple(_Lexer(text).within_quotes(""))
