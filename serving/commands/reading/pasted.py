"""Finds the commands that start servers in pasted text, and the release that the text names."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hwbed.core.errors import InputError
from hwbed.serving.commands.reading.containers import dockerfile_script, is_manifest, manifest_scripts
from hwbed.serving.commands.reading.script import Command, commands_of

MOST_CHARACTERS = 200_000
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("“”„", '"')
    | dict.fromkeys("‘’", "'")
    | dict.fromkeys("\u00a0\u202f\u3000", " ")
    | dict.fromkeys("\u2010\u2011\u2212", "-")
    | dict.fromkeys("\ufeff\u200b\u200c\u200d\u2060\ue000", "")
)
_ENTRIES = (
    ("vllm", r"vllm(@[\w.]+)? serve"),
    ("vllm", r"(-m )?(vllm\.entrypoints\.(openai\.|launchers\.)?api_server[\w.]*|dynamo\.vllm)"),
    ("vllm", r"vllm\.entrypoints\.cli\.main serve"),
    ("sglang", r"sglang serve|sglang(_router)?\.launch_server|dynamo\.sglang"),
    ("trtllm", r"trtllm-serve serve|trtllm-serve|dynamo\.trtllm"),
)
_NOT_A_SERVER = ("disaggregated", "disaggregated_mpi_worker", "mm_embedding_serve", "--help", "-h")
_OTHER_PROGRAMS = re.compile(r"(ba|z)?sh|python[\d.]*|vllm|ray|sleep|tail|hf|huggingface-cli")
_DOCKER_SWITCH = re.compile(r"-[ditP]+|--(rm|detach|interactive|tty|init|privileged|read-only)")
_MODEL_FLAG = re.compile(r"--model([-_]path)?(=.*)?", re.DOTALL)
_IMAGES = {
    "vllm": r"vllm(-openai[\w-]*|-dev)?",
    "sglang": r"sglang|sgl-dev",
    "trtllm": r"tensorrt-llm/(release|devel)",
}
_BENCHMARK = re.compile(r"vllm bench serve|bench_serving|benchmark_serving\.py|sglang\.benchmark\.serv")


class Served(NamedTuple):
    engine: str
    arguments: list[str]
    command: Command
    copies: int
    is_guess: bool = False
    """Only its flags tell the engine."""


class Pasted(NamedTuple):
    text: str
    servers: list[Served]
    commands: list[Command]

    def images(self, engine: str) -> Iterator[str]:
        pattern = re.compile(rf"[\w.:/-]+/({_IMAGES[engine]})(:[\w.-]+)?(@sha256:\w+)?")
        for command in self.commands:
            yield from (word for word in command.words if len(word) < 300 and pattern.fullmatch(word))

    def release(self, engine: str) -> str | None:
        """Return the version or the month that an image's tag, or a `pip install`, gives."""
        for image in self.images(engine):
            tag = image.partition("@")[0].rpartition("/")[2].partition(":")[2]
            if month := re.match(r"(2\d)\.(0[1-9]|1[0-2])\b", tag):  # NVIDIA's containers
                return f"20{month[1]}-{month[2]}"
            if version := re.search(r"(?:^v?|vllm[_-]v?)(\d\.\d+\.\d+)", tag):
                return version[1]
        package = "tensorrt[-_]llm" if engine == "trtllm" else engine
        pinned = re.search(rf"\b{package}(?:\[\w+\])?(?:==|@)(\d\.\d+(?:\.\d+)?)", self.text)
        return pinned[1] if pinned else None

    def benchmark(self) -> list[str]:
        """Return the words of the first command that benchmarks the server."""
        return next((each.words for each in self.commands if _BENCHMARK.search(" ".join(each.words))), [])


def _cleaned(text: str) -> str:
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"this has over {MOST_CHARACTERS:,} characters. Give only the server's command.")
    text = re.sub(r"\r\n?", "\n", text.translate(_TYPOGRAPHY))
    text = re.sub(r"(?<=\s)[–—]-?(?=[A-Za-z])", "--", text)  # Word processors join two hyphens.
    if len(blocks := re.split(r"(?m)^[ \t]*```.*$", text)) > 1:  # Markdown: what is outside is prose.
        kept = "".join(block if at % 2 else "\n" * block.count("\n") for at, block in enumerate(blocks))
        text = kept if kept.strip() else "".join(blocks)
    text = re.sub(r"(?m)^[ \t]*`([^`\n]+)`[ \t]*$", r"\1", text)
    text = re.sub(r"(?m)^[ \t]*(\([\w.-]+\) )?[\w.-]+@[\w.-]+:[^\s$#]*[$#] ", "", text)  # a prompt
    text = re.sub(r"(?m)^[ \t]*(> |!(?=\w))", "", text)  # a second prompt, or a notebook's
    text = re.sub(r"(?m)^ExecStart=", "", text)  # a unit of systemd
    text = re.sub(r"(?m)^Environment=(.*)", lambda line: re.sub(r'"(\w+)=', r'\1="', line[1]), text)
    return re.sub(r"(?m) [`^][ \t]*$", r" \\", text)  # Windows continues lines with these.


def _arguments(words: list[str]) -> tuple[str, list[str]] | None:
    """Return the engine that a command starts, and what it is given."""
    names = [word.rpartition("/")[2] for word in words]
    for at in range(len(words)):
        for length in (2, 1):
            start = " ".join(names[at : at + length])
            if engine := next((name for name, entry in _ENTRIES if re.fullmatch(entry, start)), None):
                return engine, words[at + length :]
    for at, word in enumerate(words):  # This image's entry point is the server.
        if re.search(r"(^|/)vllm-openai[\w-]*([:@][\w.:@-]+)?$", word) and "run" in words[:at]:
            rest = words[at + 1 :]
            rest = rest[1:] if rest[:1] == ["serve"] else rest
            is_other = rest and _OTHER_PROGRAMS.fullmatch(rest[0].rpartition("/")[2])
            return None if is_other else ("vllm", rest)
    return None


def _guessed(command: Command, copies: int) -> Served | None:
    """Take flags that stand alone, or that follow an image whose entry point we do not know."""
    words = command.words
    at = next((at for at, word in enumerate(words) if _MODEL_FLAG.fullmatch(word)), None)
    is_container = words[0] in ("docker", "podman", "sudo") and "run" in words[:3]
    if at is None or not (is_container or words[0].startswith("-")) or _BENCHMARK.search(" ".join(words)):
        return None
    engine = "sglang" if "path" in words[at].partition("=")[0] else "vllm"
    start = _after_image(words, at) if is_container else 0
    return Served(engine, words[start:], command, copies, is_guess=True)


def _after_image(words: list[str], latest: int) -> int:
    """The image is the first word after `run` that is neither one of Docker's flags nor a flag's value."""
    for at in range(words.index("run") + 1, latest):
        before = words[at - 1]
        is_value = before.startswith("-") and "=" not in before and not _DOCKER_SWITCH.fullmatch(before)
        if not (is_value or words[at].startswith("-")):
            return at + 1
    return latest


def _from_scripts(text: str, scripts: list[tuple[str, int]]) -> Pasted:
    servers, guesses, commands = [], [], []
    for script, copies in scripts:
        for command in commands_of(script):
            commands.append(command)
            found = None if command.words[0] in ("pkill", "pgrep", "grep") else _arguments(command.words)
            if found and found[1] and found[1][0] not in _NOT_A_SERVER:
                servers.append(Served(*found, command, copies))
            elif not found and (guess := _guessed(command, copies)):
                guesses.append(guess)
    return Pasted(text, servers or guesses, commands)


def read_pasted(text: str) -> Pasted:
    text, fault = _cleaned(text), None
    if is_manifest(text):
        try:
            if (pasted := _from_scripts(text, list(manifest_scripts(text)))).servers:
                return pasted
        except InputError as error:
            fault = error
    if fault and re.search(r"\{\{-? *(\.|include|toYaml)", text):
        raise InputError("this is a Helm template, without its values. Give what `helm template` prints.")
    if fault and not re.search(r"<<|^#!", text):  # A script may only be writing some YAML.
        raise fault
    pasted = _from_scripts(text, [(dockerfile_script(text) or text, 1)])
    if not pasted.servers:
        raise InputError(
            "found no command that starts a server. Give one such as `vllm serve MODEL`, "
            "`python3 -m sglang.launch_server --model-path MODEL` or `trtllm-serve MODEL`."
        )
    return pasted
