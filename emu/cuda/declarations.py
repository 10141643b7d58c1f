"""Splits C++ tokens into declarations, and says what each one declares. It does not parse their insides."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from hwbed.emu.cuda.tokens import CLOSING, NAME, OPENING, Macro, Token

_CLASS_KEYS = {"struct", "class", "union", "enum"}
_ATTRIBUTES = {
    *("__attribute__", "__declspec", "alignas", "__align__", "__builtin_align__", "decltype", "noexcept"),
    *("__launch_bounds__", "__cluster_dims__", "__maxnreg__", "requires", "explicit", "_Pragma"),
}
_NO_NAMES = {"const", "final", "constexpr", "static", "typedef", "void", "int", "float", "auto", "struct"}


class Macros:
    """Every definition of every macro in a set of files."""

    def __init__(self, definitions: Iterable[Macro]) -> None:
        self.by_name: dict[str, list[Macro]] = {}
        for macro in definitions:
            self.by_name.setdefault(macro.name, []).append(macro)

    def expanded(self, words: Iterable[str]) -> set[str]:
        """Return these words, and all that they may expand to."""
        found = set(words)
        waiting = list(found & self.by_name.keys())
        while waiting:
            for macro in self.by_name[waiting.pop()]:
                waiting += (macro.words - found) & self.by_name.keys()
                found |= macro.words
        return found

    def takes_arguments(self, name: str) -> bool:
        return any(macro.takes_arguments for macro in self.by_name.get(name, ()))

    def makes_declarations(self, name: str) -> bool:
        return not self.expanded([name]).isdisjoint({"{", "}", ";", "using", "typedef"})


@dataclass(eq=False)
class Declaration:
    kind: str
    """function, class, macro (a use of one), namespace (its opening), or other."""
    tokens: Sequence[Token]
    head: Sequence[str]
    """The words before its body."""
    names: set[str] = field(default_factory=set)
    members: "list[Declaration]" = field(default_factory=list)


def declarations(tokens: Sequence[Token], macros: Macros) -> list[Declaration]:
    return list(_Splitter(tokens, macros).between(0, len(tokens)))


class _Splitter:
    def __init__(self, tokens: Sequence[Token], macros: Macros) -> None:
        self._tokens, self._macros = tokens, macros
        self._words = [token.text for token in tokens] + [";"] * 3  # So that looking ahead is safe.
        self._closers, opened = dict[int, int](), list[int]()
        for index, word in enumerate(self._words):
            if word in OPENING:
                opened.append(index)
            elif word in CLOSING and opened:
                self._closers[opened.pop()] = index

    def between(self, at: int, end: int) -> Iterator[Declaration]:
        """A namespace's contents follow its opening, as if they were outside it."""
        words = self._words
        while at < end:
            if words[at] in (";", "}", ""):
                at += 1
            elif words[at] in ("public", "private", "protected") and words[at + 1] == ":":
                at += 2
            elif words[at] == "extern" and words[at + 1].startswith('"') and words[at + 2] == "{":
                at += 3
            else:
                found = self._namespace(at) or self._macro(at) or self._declaration(at, end)
                at += max(len(found.tokens), 1)
                yield found

    def _after(self, at: int) -> int:
        return self._closers.get(at, at) + 1

    def _after_angles(self, start: int) -> int:
        """Skip template arguments, if some start here."""
        at, depth = start, 0
        while self._words[start] == "<" and self._words[at] != ";":
            depth += (self._words[at] == "<") - (self._words[at] == ">")
            at = self._after(at)
            if not depth:
                return at
        return start

    def _namespace(self, start: int) -> Declaration | None:
        at = start + (self._words[start] == "inline")
        if self._words[at] != "namespace":
            return None
        while self._words[at] not in ("{", "=", ";"):
            at += 1
        if self._words[at] != "{":
            return None
        head = self._words[start:at]
        return Declaration("namespace", self._tokens[start : at + 1], head, self._macros.expanded(head))

    def _macro(self, start: int) -> Declaration | None:
        """A macro that stands for declarations may have no semicolon after it."""
        name, macros = self._words[start], self._macros
        is_called = self._words[start + 1] == "("
        end = self._after(start + 1) if is_called else start + 1
        if name in macros.by_name:
            stands_alone = macros.makes_declarations(name)
        else:
            stands_alone = name.isupper() and (is_called or "NAMESPACE" in name)
        if not stands_alone or self._words[end] in ("{", ":", "::", "="):
            return None
        tokens = self._tokens[start : end + (self._words[end] == ";")]
        return Declaration("macro", tokens, self._words[start:end])

    def _declaration(self, start: int, end: int) -> Declaration:
        words, found = self._words, Declaration("other", (), ())
        at, body, is_named, in_value = start, None, False, False
        while at < end and words[at] != ";":
            word, following = words[at], self._after(at)
            if word == "{" and not in_value:
                body = body or at
                if found.kind == "function" and words[following] not in (",", "{"):
                    at = following - 1
                    break
                is_named = found.kind == "function"  # A variable or a typedef may follow a class.
            elif word in ("=", ",") and found.kind != "function":
                in_value = word == "="
            elif word == ":":
                is_named = True
            elif word in _ATTRIBUTES or self._macros.takes_arguments(word):
                following = self._after(following) if words[following] == "(" else following
            elif NAME.fullmatch(word):
                following = following if word == "operator" else self._after_angles(following)
                if not is_named and not in_value:
                    is_named = self._note(found, at, following)
            at = following
        found.tokens, found.head = self._tokens[start : min(at + 1, end)], words[start : body or at]
        if found.head[:2] == ["using", "namespace"]:
            found.names.clear()
        elif body and found.kind == "class" and "enum" in found.head:
            found.names.update(filter(NAME.fullmatch, words[body : self._after(body)]))
        elif body and found.kind == "class":
            found.members = list(self.between(body + 1, self._after(body) - 1))
        return found

    def _note(self, found: Declaration, at: int, following: int) -> bool:
        """Record what this word says of the declaration. Return whether no more names can follow."""
        word, (sign, inside) = self._words[at], self._words[following : following + 2]
        if word in _CLASS_KEYS:
            found.kind = "class"
        elif word == "operator":
            found.kind, found.names = "function", set()
        elif sign == "(" and inside in ("*", "&"):
            found.names.add(self._words[following + 2])
        elif sign == "(" and not inside[:1].isdigit() and word != "static_assert":
            found.kind, found.names = "function", {word}
        elif word not in _NO_NAMES and (
            sign in _ATTRIBUTES or sign in (*OPENING, "=", ";", ",", ":", "final")
        ):
            found.names.add(word)
        return found.kind == "function"
