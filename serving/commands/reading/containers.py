"""Rewrites a Dockerfile, a Kubernetes manifest or a Compose file as the shell commands that it stands for."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hwbed.core.io.documents import parse_yaml
from hwbed.serving.commands.reading.script import as_shell

_MANIFEST_KEY = re.compile(r'(?m)^[ \t]*(- +)?(image|command|args|run):|"(image|command|args)" *:')
_LIST = re.compile(r"""\s*(\[\s*["']|- +["']?(-|vllm|python|sglang|trtllm))""")
_NO_SERVER = re.compile(r".*Probe|lifecycle|initContainers|healthcheck")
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


def _image(node: dict[str, Any], parts: list[Any]) -> str:
    """A fragment has none. It is taken for vLLM's, unless it has SGLang's flag for the model."""
    image = node.get("image")
    if isinstance(image, dict):  # as in Helm's values
        return f"{image.get('repository')}:{image.get('tag')}"
    return str(image or ("unknown" if "--model-path" in str(parts) else "vllm/vllm-openai"))


def _containers(node: Any, replicas: int) -> Iterator[tuple[str, int]]:
    if isinstance(node, dict):
        deploy = node["deploy"] if isinstance(node.get("deploy"), dict) else {}  # as in Compose
        own = node.get("replicas", deploy.get("replicas"))
        replicas = own if isinstance(own, int) and own > 0 else replicas
        parts = [node[key] for key in ("entrypoint", "command", "args") if node.get(key)]
        exports = list(_exports(node.get("env") or node.get("environment") or node.get("envs")))
        if isinstance(node.get("run"), str):  # as in SkyPilot
            yield "\n".join([*exports, node["run"]]), replicas
        elif parts or "image" in node:
            if all(isinstance(part, list) for part in parts):
                parts = [[word for part in parts for word in part]]
            start = f"docker run {as_shell([_image(node, parts)])}"
            yield "\n".join([*exports, " ".join([start, *map(_shell, parts)])]), replicas
        node = [inner for key, inner in node.items() if not _NO_SERVER.fullmatch(str(key))]
    for inner in node if isinstance(node, list) else ():
        yield from _containers(inner, replicas)


def is_manifest(text: str) -> bool:
    return bool(_MANIFEST_KEY.search(text) or _LIST.match(text))


def manifest_scripts(text: str) -> Iterator[tuple[str, int]]:
    """Yield a script for each container, and how many copies of it are asked for."""
    before = ""
    for document in re.split(r"(?m)^---[ \t]*$", text):
        if is_manifest(document):  # Blank lines keep the numbers of the others, for errors.
            data = parse_yaml(before + document, "the manifest").data
            is_bare = isinstance(data, list) and _LIST.match(document)  # only the list of arguments
            yield from _containers({"args": data} if is_bare else data, 1)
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
