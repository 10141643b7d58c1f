"""Rewrites a Dockerfile, a Kubernetes manifest or a Compose file as the shell commands that it stands for."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hwbed.core.io.documents import parse_yaml
from hwbed.serving.commands.reading.script import as_shell

_MANIFEST_KEY = re.compile(r"(?m)^[ \t]*(- +)?(image|command|args):")
_INSTRUCTION = re.compile(r"(?m)^[ \t]*(FROM|ENV|ARG|ENTRYPOINT|CMD)[ \t]+(.*)")


def _shell(value: Any) -> str:
    """A list gives the words. An item such as `--flag 2` is taken as two."""
    if not isinstance(value, list):
        return "" if value is None else re.sub(r"\n(?=\s*-)", " ", str(value).strip())
    words = []
    for item in value:
        text = json.dumps(item) if isinstance(item, dict | bool) else str(item)
        words += text.split(maxsplit=1) if re.match(r"--?[\w.-]+ ", text) else [text]
    for at, word in enumerate(words[:-1]):
        if re.fullmatch(r"-[a-z]*c", word) and at and words[at - 1].endswith("sh"):
            return "\n" + " ".join(words[at + 1 :])
    return as_shell(words)


def _exports(environment: Any) -> Iterator[str]:
    items = environment.items() if isinstance(environment, dict) else environment
    for item in items if isinstance(environment, dict | list) else ():
        if isinstance(item, dict):
            item = (item.get("name"), item.get("value"))
        name, value = item if isinstance(item, tuple) else str(item).partition("=")[::2]
        if value is not None and re.fullmatch(r"[A-Za-z_]\w*", str(name)):
            yield f"{name}={as_shell([str(value)])}"


def _containers(node: Any, replicas: int) -> Iterator[tuple[str, int]]:
    if isinstance(node, dict):
        own = node.get("replicas")
        replicas = own if isinstance(own, int) and own > 0 else replicas
        parts = [node[key] for key in ("entrypoint", "command", "args") if node.get(key)]
        if parts or "image" in node:
            if all(isinstance(part, list) for part in parts):
                parts = [[word for part in parts for word in part]]
            start = f"docker run {as_shell([str(node.get('image', 'vllm/vllm-openai'))])}"
            exports = _exports(node.get("env") or node.get("environment"))
            yield "\n".join([*exports, " ".join([start, *map(_shell, parts)])]), replicas
        node = list(node.values())
    for inner in node if isinstance(node, list) else ():
        yield from _containers(inner, replicas)


def is_manifest(text: str) -> bool:
    return _MANIFEST_KEY.search(text) is not None


def manifest_scripts(text: str) -> Iterator[tuple[str, int]]:
    """Yield a script for each container, and how many copies of it are asked for."""
    before = ""
    for document in re.split(r"(?m)^---[ \t]*$", text):
        if is_manifest(document):  # Blank lines keep the numbers of the others, for errors.
            yield from _containers(parse_yaml(before + document, "the manifest").data, 1)
        before += "\n" * document.count("\n")


def dockerfile_script(text: str) -> str | None:
    instructions = _INSTRUCTION.findall(re.sub(r"\\[ \t]*\n", " ", text))
    last = dict(instructions)
    if not last.keys() & {"ENTRYPOINT", "CMD"}:
        return None
    settings = (rest for name, rest in instructions if name in ("ENV", "ARG"))
    lines = [re.sub(r"^(\w+)[ \t]+", r"\1=", rest) for rest in settings]
    parts: list[Any] = []
    for rest in (last[name] for name in ("ENTRYPOINT", "CMD") if name in last):
        try:
            parts.append(json.loads(rest))
        except (ValueError, RecursionError):
            parts.append(rest)
    if all(isinstance(part, list) for part in parts):
        parts = [[word for part in parts for word in part]]
    image = last.get("FROM", "vllm/vllm-openai")
    return "\n".join([*lines, " ".join(["docker run", image, *map(_shell, parts)])])
