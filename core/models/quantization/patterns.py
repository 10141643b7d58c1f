"""The lists by which a quantization config picks modules, and each method's way to match them."""

import fnmatch
import math
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from hwbed.core.models.hf_config import Config
from hwbed.core.models.quantization.scheme import Module

Matcher = Callable[[Module], bool]

MOST_PATTERNS = 2000
"""Of those that must each be tried on every module of a layer."""
MOST_REGEX_S = 2.0
_MOST_REGEX_CHARACTERS = _MOST_REPEATS = 100_000
_LAYER = re.compile(r"layers\.\d+\.")
_EXPERTS = re.compile(r".*?\bexperts\b")


def exact(config: Config, key: str) -> Matcher:
    """A layer's experts are picked by the name of any of them."""
    listed = set(config.texts(key))
    listed |= {found[0] for name in listed if "experts" in name and (found := _EXPERTS.match(name))}
    return lambda module: not listed.isdisjoint(module.names)


def _any_pattern(config: Config, key: str, fits: Callable[[str, str], bool]) -> Matcher:
    """Try a pattern that names a layer only on that layer's modules, since real lists have thousands."""

    def layer_in(name: str) -> str:
        found = _LAYER.search(name)
        return found[0] if found else ""

    by_layer: dict[str, list[tuple[str, str]]] = {"": []}
    for pattern in dict.fromkeys(config.texts(key)):
        if pattern and not re.search(r"experts\.[1-9]", pattern):  # The first expert stands for all.
            literal = max(re.split(r"[*?]|\[.*", pattern), key=len)
            by_layer.setdefault(layer_in(pattern), []).append((literal, pattern))
    check_count(config, key, max(map(len, by_layer.values())))

    def matches(name: str) -> bool:
        tried = (by_layer.get(layer, ()) for layer in {"", layer_in(name)})
        return any(fits(name, pattern) for some in tried for literal, pattern in some if literal in name)

    return lambda module: any(map(matches, module.names))


def check_count(config: Config, key: str, count: int) -> None:
    if count > MOST_PATTERNS:
        raise config.error(key, f"{count:,} patterns are more than the limit of {MOST_PATTERNS:,}.")


def substrings(config: Config, key: str) -> Matcher:
    return _any_pattern(config, key, lambda name, pattern: pattern in name)


def components(config: Config, key: str) -> Matcher:
    """A pattern is one part of the name, or its first parts."""
    return _any_pattern(
        config, key, lambda name, pattern: f"{name}.".startswith(f"{pattern}.") or pattern in name.split(".")
    )


def _fits_wildcard(name: str, pattern: str) -> bool:
    if "*" not in pattern[:-1] and "?" not in pattern and "[" not in pattern:  # as most are, and quicker
        return name.startswith(pattern[:-1]) if pattern.endswith("*") else name == pattern
    return fnmatch.fnmatchcase(name, pattern)


def substrings_or_wildcards(config: Config, key: str) -> Matcher:
    named = exact(config, key)
    fitting = _any_pattern(
        config, key, lambda name, pattern: pattern in name or _fits_wildcard(name, pattern)
    )
    return lambda module: named(module) or fitting(module)


@dataclass
class Budget:
    """The processor time that matching has taken so far."""

    spent_s: float = 0.0


class Regexes:
    """Regular expressions, of which one must match from a name's start. A slow one is refused."""

    def __init__(self, config: Config, key: str, patterns: Sequence[str], budget: Budget) -> None:
        import regex  # Unlike `re`, it can give up. vLLM matches with it too.

        self._config, self._key, self._budget = config, key, budget
        check_count(config, key, len(patterns))
        if sum(map(len, patterns)) > _MOST_REGEX_CHARACTERS:
            raise config.error(
                key, f"the regular expressions have more than {_MOST_REGEX_CHARACTERS:,} characters."
            )
        if sum(map(_unrolled, patterns)) > _MOST_REPEATS:
            raise config.error(key, f"the regular expressions ask for more than {_MOST_REPEATS:,} repeats.")
        self._compiled = []
        for pattern in patterns:
            try:
                self._compiled.append((_literal_in(pattern), regex.compile(pattern)))
            except (regex.error, RecursionError, ValueError, KeyError) as error:
                raise config.error(key, f"'{pattern}' is not a valid regular expression: {error}.") from None

    def match(self, names: Iterable[str]) -> bool:
        for name in names:
            for literal, compiled in self._compiled:
                if literal not in name:
                    continue
                start_s = time.thread_time()
                try:
                    found = compiled.match(name, timeout=max(MOST_REGEX_S - self._budget.spent_s, 1e-3))
                except TimeoutError:
                    self._budget.spent_s = math.inf
                self._budget.spent_s += time.thread_time() - start_s
                if self._budget.spent_s > MOST_REGEX_S:
                    problem = (
                        f"the regular expression '{compiled.pattern}' takes too long to match. Simplify it."
                    )
                    raise self._config.error(self._key, problem)
                if found:
                    return True
        return False


def _unrolled(pattern: str) -> int:
    """Bound the work of compiling, which writes out each counted repeat."""
    return math.prod(max(int(count[:9]), 1) for count in re.findall(r"\{(\d+)", pattern))


def _literal_in(pattern: str) -> str:
    """Return text that any match must hold, or "" if that is hard to tell. It spares most tries."""
    ungrouped = re.sub(r"\([^()]*\)", ".", pattern)
    if "(?" in pattern or re.search(r"[|()\[{]|\\[^.dw]", ungrouped):
        return ""
    runs = [""]
    for atom, repeat in re.findall(r"(\\.|.)([*+?]*)", ungrouped):
        if repeat or atom in (".", "^", "$", r"\d", r"\w"):
            runs.append("")
        else:
            runs[-1] += atom[-1]
    return max(runs, key=len)


def names_or_regexes(config: Config, key: str, budget: Budget) -> Matcher:
    """An entry is a whole name, or `re:` and a regular expression."""
    named = exact(config, key)
    patterns = [entry.removeprefix("re:") for entry in config.texts(key) if entry.startswith("re:")]
    if not patterns:
        return named
    regexes = Regexes(config, key, patterns, budget)
    return lambda module: named(module) or regexes.match(module.inner_names or module.names)
