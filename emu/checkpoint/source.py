"""Finds a checkpoint's files: in a folder, from an index or one file, or on the Hugging Face Hub."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.io.documents import read_json
from hwbed.core.models.hub import as_named, fetch_folder, is_hub_id
from hwbed.emu.checkpoint.shards import Stored, read_header

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_COMPANION_TYPES = ("json", "txt", "model", "spm", "codes", "jinja", "tiktoken", "py")
_COMPANIONS = (*(f"*.{suffix}" for suffix in _COMPANION_TYPES), "LICENSE*", "NOTICE*")


@dataclass(frozen=True)
class Source:
    shards: list[list[Stored]]
    tensors: dict[str, Stored]
    config: dict[str, Any]
    companions: list[Path]
    """The tokenizer and the other small files that belong with the weights."""
    name: str
    """As the user gave it."""

    @property
    def folder(self) -> Path:
        return next(iter(self.tensors.values())).path.parent

    def companion(self, name: str) -> Path | None:
        return next((file for file in self.companions if file.name == name), None)

    @property
    def quantization(self) -> dict[str, Any]:
        """The config's account of its quantization, which a multimodal model may give for its text part."""
        for level in (self.config, self.config.get("text_config")):
            if isinstance(level, dict) and isinstance(level.get("quantization_config"), dict):
                return dict(level["quantization_config"])
        return {}


def open_source(model: str | Path) -> Source:
    path = Path(model).expanduser()
    if not path.exists():
        if isinstance(model, Path) or not is_hub_id(model) or path.suffix in (".safetensors", ".json"):
            raise InputError(f"'{model}' is not a file, a folder or a Hugging Face id (owner/name).")
        path = _download(model)
    if path.is_dir():
        path = next((path / name for name in (SINGLE, INDEX) if (path / name).exists()), path)
    listed = _read_index(path) if path.suffix == ".json" and path.is_file() else {}
    files = sorted(set(listed.values())) or (_loose_shards(path) if path.is_dir() else [path])
    if not listed:
        _require_all_shards(files)
    shards = [read_header(file) for file in files]
    tensors: dict[str, Stored] = {}
    for tensor in (tensor for shard in shards for tensor in shard):
        if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
            raise InputError(
                f"{tensor.name} is in {first.path.name} too. Name one file.", where=str(tensor.path)
            )
    for name, file in listed.items():
        if name not in tensors:
            raise InputError(f"{name} is missing, though {path.name} lists it here.", where=str(file))

    if files == [path] and path.name != SINGLE:  # What lies beside a loose file may be another model's.
        return Source(shards, tensors, {}, [], str(model))
    folder = files[0].parent
    config = read_json(folder / CONFIG, lines=False).data if (folder / CONFIG).exists() else {}
    found = {file for pattern in _COMPANIONS for file in folder.glob(pattern) if file.is_file()}
    companions = [file for file in sorted(found) if not file.name.endswith(".index.json")]
    return Source(shards, tensors, config, companions, str(model))


def _download(model_id: str) -> Path:
    folder = fetch_folder(model_id, [*_COMPANIONS, SINGLE])
    if (folder / SINGLE).exists():
        return folder
    # A repository may hold its weights twice, so the index says which files to take.
    shards = _read_index(folder / INDEX).values() if (folder / INDEX).exists() else ()
    same_commit = f"{as_named(model_id).name}@{folder.name}"
    return fetch_folder(
        same_commit, sorted({glob.escape(shard.name) for shard in shards}) or ["*.safetensors"]
    )


def _read_index(path: Path) -> dict[str, Path]:
    files = read_json(path, lines=False).data.get("weight_map")
    if not files or not isinstance(files, dict):
        raise InputError(
            "this is no safetensors index: it has no weight_map. Name the folder.", where=str(path)
        )
    for name, file in files.items():
        if not isinstance(file, str) or Path(file).name != file:
            raise InputError(f"{name} must be in a file of this folder; got {file!r}.", where=str(path))
    return {name: path.with_name(file) for name, file in files.items()}


def _loose_shards(folder: Path) -> list[Path]:
    files = sorted(file for file in folder.glob("*.safetensors") if not file.name.startswith("."))
    if not files:
        pickled = " Its .bin files are pickles, which hwbed never loads." if any(folder.glob("*.bin")) else ""
        raise InputError(f"there is no .safetensors file here.{pickled}", where=str(folder))
    return files


def _require_all_shards(files: list[Path]) -> None:
    for file in files:
        if (numbered := re.fullmatch(r"(.*-)\d+(-of-(\d+)\.safetensors)", file.name)) is not None:
            have = sum(f.name.startswith(numbered[1]) and f.name.endswith(numbered[2]) for f in files)
            if have < int(numbered[3]):
                problem = (
                    f"this gives only {have} of {int(numbered[3])} shards. Name a folder with all of them."
                )
                raise InputError(problem, where=str(file))
