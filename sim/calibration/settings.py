"""A file of measurements as a scenario names it, and the server that it was taken on."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.documents import Document, read_json, read_yaml
from hwbed.core.io.files import read_text
from hwbed.core.io.tables.reader import DecimalMark
from hwbed.core.models.catalog import ModelSetting
from hwbed.core.models.model import Model
from hwbed.core.settings import CallerText, FileSetting, Settings, Sources
from hwbed.sim.calibration.companions import companions
from hwbed.sim.deployment import DeploymentSettings
from hwbed.sim.server.settings import Engine
from hwbed.sim.stacks.stack import DEFAULT_STACK, StackName, load_stack

_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".gz")
_MODEL_FILE, _LENGTHS_FILE = "model_config.json", "request_lengths.csv"
_METADATA: dict[str, Callable[[Path], Document]] = {"meta.json": read_json, "meta.yaml": read_yaml}


def release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def _near(file: Path, name: str) -> Path | None:
    """Find a file beside this one, or one folder up."""
    folder = file.resolve().parent
    return next((path for path in (folder / name, folder.parent / name) if path.is_file()), None)


def metadata_near(file: Path) -> dict[str, Any]:
    """Return what LLMServingSim's tools record about the server of a measurement, if anything."""
    for name, read in _METADATA.items():
        if (path := _near(file, name)) and "vllm_version" in read_text(path):
            return dict(read(path).data)
    return {}


class Measurement(Settings):
    """A file or a folder, or `file` with the settings that it was measured under."""

    shorthand: ClassVar[str] = "file"

    file: FileSetting
    """A kernel table, timed steps, a request log, or a benchmark tool's result."""
    model: ModelSetting | None = None
    """By default a model_config.json beside the file or one folder up, the study's, or the file's own id."""
    stack: StackName | None = None
    """By default the vLLM that a meta.json or meta.yaml nearby records, the study's, or the file's own."""
    engine: Engine = Engine()
    """Keys that differ from the study's. A folder named tp2 sets tensor_parallel_size."""
    lengths: FileSetting | None = None
    """A step trace's requests, in order. By default a request_lengths.csv beside it or one folder up."""
    select: dict[str, str | float] = Field(default_factory=dict)
    """Columns, each with the value of the rows to keep. By default this GPU's, at the latest version."""
    decimal_mark: DecimalMark | None = None
    """For numbers such as 1.234, where the table does not settle it: point or comma."""
    optional: bool = False
    """Pass over the file, with a warning, if it holds no known measurement. Set for the files of a folder."""

    @classmethod
    def completed(cls, data: dict[str, Any], sources: Sources) -> dict[str, Any]:
        if not isinstance(data.get("file"), str | Path):
            return data
        file = sources.path(data["file"])
        for path in filter(None, (*companions(file), *(_near(file, name) for name in _METADATA))):
            sources.record(path)
        found: dict[str, Any] = {"model": _near(file, _MODEL_FILE), "lengths": _near(file, _LENGTHS_FILE)}
        if version := release(str(metadata_near(file).get("vllm_version")))[:2]:
            with contextlib.suppress(InputError):  # A build from source has no release's number.
                found["stack"] = load_stack("vllm-" + ".".join(map(str, version))).name
        split = re.fullmatch(r"tp(\d+)", file.resolve().parent.name)
        if split and isinstance(data.get("engine", {}), dict):
            data = data | {"engine": {"tensor_parallel_size": int(split[1])} | data.get("engine", {})}
        return found | data


def with_folders_opened(entries: Any, sources: Sources) -> Any:
    """Replace each folder in a list of measurements by its files."""
    if not isinstance(entries, list):
        return entries
    return [file for entry in entries for file in _files(entry, sources)]


def _files(entry: Any, sources: Sources) -> Iterator[Any]:
    keys = entry if isinstance(entry, dict) else {"file": entry}
    if not isinstance(name := keys.get("file"), str | Path) or not sources.path(name).is_dir():
        yield entry
        return
    paths = [
        path
        for path in sorted(sources.path(name).rglob("*"))
        if path.suffix.lower() in _SUFFIXES
        and path.is_file()
        and path.name not in (_MODEL_FILE, _LENGTHS_FILE, *_METADATA)
        and not _is_result(path, sources.path(name))
    ]
    if not paths:
        raise InputError(f"the folder {name} has no {', '.join(_SUFFIXES)} file.")
    yield from ({"optional": True} | keys | {"file": CallerText(path)} for path in paths)


def _is_result(path: Path, folder: Path) -> bool:
    """Return whether a file is in an hwbed run's folder below `folder`. Its tables are no measurements."""
    below = [folder / parent for parent in path.relative_to(folder).parents[:-1]]
    return any((parent / "run.json").exists() and (parent / "report.html").exists() for parent in below)


class MeasuredServer(Settings):
    """What measurements were taken on, where they do not say."""

    model: ModelSetting | None = None
    """The model of steps and runs."""
    stack: StackName | None = None
    """Their engine and release, as vllm-0.19 or sglang. By default a file's own, else the newest vLLM."""
    engine: Engine = Engine()

    def under(
        self,
        entry: Measurement,
        gpu: Gpu,
        model: Model | None = None,
        engine: Engine | None = None,
        stack: str | None = None,
    ) -> DeploymentSettings:
        """Return one file's server. `model`, `engine` and `stack` are what the file itself records."""
        if (chosen := entry.model or self.model or model) is None:
            raise InputError("its model is unknown. Give --model, or `model`.", where=str(entry.file.path))
        keys = (engine or Engine()).given() | self.engine.given() | entry.engine.given()
        name = load_stack(entry.stack or self.stack or stack or DEFAULT_STACK).name
        return DeploymentSettings.model_construct(
            gpu=gpu, model=chosen, stack=name, engine=Engine().model_copy(update=keys)
        )
