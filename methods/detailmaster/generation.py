"""Makes each record's picture with a `diffusers` pipeline. It resumes, and overwrites nothing."""

import hashlib
import inspect
import io
import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError, require_packages, suggest
from hwbed.core.io.documents import read_json
from hwbed.core.io.staging import replace_bytes, replace_text
from hwbed.core.models.hub import Location, as_named, first_line, locate
from hwbed.core.settings import FormatVersion, Settings, Whole, validate
from hwbed.core.study import unwatched
from hwbed.emu.checkpoint.safe_loading import require_only_data, without_hub_kernels
from hwbed.methods.detailmaster.pictures import files_in, require_own_stems, stem
from hwbed.methods.detailmaster.records import Record, checked

MANIFEST = "generation.json"
_UNKNOWN, _ON_GPU = "unknown", "bfloat16"
_OURS = ("prompt", "generator", "output_type", "return_dict", "num_images_per_prompt")


class Manifest(Settings):
    """How a folder's pictures were made."""

    format_version: FormatVersion
    pipeline: str
    revision: str | None = None
    """The pipeline's commit on the Hub, if it is known."""
    dtype: str = _UNKNOWN
    seed: Whole
    options: dict[str, Any]
    prompts: dict[str, str]
    """The SHA-256 of each picture's prompt."""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _prompts(records: Sequence[Record]) -> dict[str, str]:
    require_own_stems(record.key for record in records)
    prompts: dict[str, str] = {}
    for record in records:
        if prompts.setdefault(stem(record.key), record.polished_prompt) != record.polished_prompt:
            raise InputError(f"{record.key} has two prompts, and one picture cannot be made from both.")
    return prompts


def _manifest_in(folder: Path) -> Manifest | None:
    if not (file := folder / MANIFEST).exists():
        return None
    try:
        return validate(Manifest, read_json(file, lines=False))
    except InputError as error:
        problem = f"{file} is not a manifest that can be added to. Choose another folder."
        raise InputError(f"{problem} {error}") from error


def planned(
    records: Sequence[Record],
    name: str,
    folder: Path,
    seed: int | None,
    options: Mapping[str, Any],
    dtype: str | None,
) -> Manifest:
    """Return the folder's next manifest, if these pictures may join its own. None is any seed or dtype."""
    if ours := [key for key in options if key in _OURS]:
        raise InputError(f"the option {ours[0]} is set for each picture. Leave it out.")
    try:
        recipe = {"pipeline": name, "options": json.loads(json.dumps(dict(options)))}
    except TypeError as error:
        problem = "options are recorded with the pictures, so must be plain values"
        raise InputError(f"{problem}: {error}.") from error
    recipe |= {} if seed is None else {"seed": int(seed)}
    recipe |= {} if dtype is None else {"dtype": dtype}
    digests = {key: _digest(prompt) for key, prompt in _prompts(records).items()}
    before = _manifest_in(folder)
    made = {stem(file.name) for file in files_in(folder)} if folder.exists() else set()
    if made:
        if before is None:
            raise InputError(f"{folder} holds pictures that were not generated here. Choose another folder.")
        changed = [f"{key} {getattr(before, key)}" for key in recipe if getattr(before, key) != recipe[key]]
        stale = [key for key in digests if key in made and before.prompts.get(key) != digests[key]]
        changed += [f"another prompt for {key}" for key in stale]
        if changed:
            raise InputError(f"the pictures in {folder} were made with {changed[0]}. Choose another folder.")
        digests, recipe["revision"] = before.prompts | digests, before.revision
    return Manifest.model_validate({"format_version": 1, "seed": 0, **recipe, "prompts": digests})


def _require_same_revision(folder: Path, location: Location) -> None:
    before = _manifest_in(folder)
    if before and before.revision not in (None, location.revision):
        raise InputError(
            f"the pictures in {folder} were made with another revision of {location.name}. To add to them, "
            f"give the pipeline as {location.name}@{before.revision}. Otherwise choose another folder."
        )


def name_of(pipeline: Any) -> str:
    if isinstance(pipeline, str | Path):
        return str(Path(pipeline).resolve() if Path(pipeline).is_dir() else as_named(str(pipeline)).name)
    if not (source := getattr(pipeline, "name_or_path", None)):
        raise InputError("this pipeline has no name. Give `name`, so that two are not mixed in one folder.")
    return name_of(source)


def _dtype_of(pipeline: Any, device: str | None, dtype: str | None) -> str:
    from hwbed.methods.detailmaster.pretrained import device_and_dtype

    if isinstance(pipeline, str | Path):
        return str(device_and_dtype(device, dtype, on_gpu=_ON_GPU)[1]).removeprefix("torch.")
    return str(getattr(pipeline, "dtype", _UNKNOWN)).removeprefix("torch.")


@contextmanager
def _loading(source: str | Path) -> Iterator[Any]:
    require_packages("generating pictures needs more packages", "torch", "diffusers")
    import diffusers
    import transformers

    loggings = (diffusers.utils.logging, transformers.utils.logging)
    showing: list[Any] = [each for each in loggings if each.is_progress_bar_enabled()]
    for logging in showing:
        logging.disable_progress_bar()
    try:
        yield diffusers.DiffusionPipeline
    except Exception as error:  # The loaders raise errors of many kinds for a bad or absent file.
        raise InputError(f"cannot load the pipeline {source}: {first_line(error)}") from error
    finally:
        for logging in showing:
            logging.enable_progress_bar()


def require_pipeline(source: str) -> None:
    with _loading(source) as pipelines:
        location = locate(source)
        pipelines.load_config(location.name, revision=location.revision)


def _require_only_data(pipelines: Any, source: Location) -> None:
    folder = Path(source.name)
    if not folder.is_dir():
        safely = {"use_safetensors": True, "trust_remote_code": False}
        folder = Path(pipelines.download(source.name, revision=source.revision, **safely))
    parts = [folder / name for name, part in pipelines.load_config(folder).items() if isinstance(part, list)]
    for part in (folder, *filter(Path.is_dir, parts)):
        require_only_data(Location(str(part)))


def _loaded(source: Location, device: str | None, dtype: str | None) -> Any:
    from hwbed.methods.detailmaster.pretrained import device_and_dtype

    device, kind = device_and_dtype(device, dtype, on_gpu=_ON_GPU)
    with _loading(source.name) as pipelines, without_hub_kernels(), warnings.catch_warnings():
        # Older versions ignore its new name, `dtype`, and would load in float32.
        warnings.filterwarnings("ignore", "`torch_dtype` is deprecated")
        _require_only_data(pipelines, source)
        pipeline = pipelines.from_pretrained(
            source.name,
            torch_dtype=kind,
            revision=source.revision,
            use_safetensors=True,
            trust_remote_code=False,
        )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device)


def _require_options(pipeline: Any, options: Mapping[str, Any]) -> None:
    """Some pipelines ignore a keyword that they do not know, such as a longer `max_sequence_length`."""
    if not callable(pipeline) or "prompt" not in (known := inspect.signature(pipeline).parameters):
        raise InputError(f"{type(pipeline).__name__} is not a text-to-image pipeline.")
    for key in options:
        if key not in known:
            raise InputError(f"{type(pipeline).__name__} has no option '{key}'. {suggest(key, known)}")


def _make(pipeline: Any, prompt: str, file: Path, manifest: Manifest) -> str:
    import torch

    # Noise drawn on the CPU, from the picture's name, is the same on any device and in any order.
    generator = torch.Generator().manual_seed(int(_digest(f"{manifest.seed} {file.stem}")[:15], 16))
    try:
        output = pipeline(prompt=prompt, generator=generator, **manifest.options)
    except ValueError as error:
        raise InputError(f"the pipeline refused to make {file.name}: {first_line(error)}") from error
    if any(getattr(output, "nsfw_content_detected", None) or ()):  # Its black picture would fail every item.
        return "withheld"
    output.images[0].save(content := io.BytesIO(), "PNG")
    replace_bytes(file, content.getvalue())
    return "made"


def generate(
    records: Sequence[Record],
    pipeline: Any,
    folder: str | Path,
    *,
    name: str | None = None,
    seed: int = 0,
    options: Mapping[str, Any] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    progress: Callable[[float], None] = unwatched,
) -> pd.DataFrame:
    """Make the pictures that `folder` lacks. `pipeline` is a loaded one, or an id or folder to load.

    `name` is recorded in place of its own, and is needed if it has none. `options` go to each call of it.
    Returns each picture's status: made, kept from before, or withheld by the pipeline's safety checker.
    """
    records, folder, options, rows = checked(records), Path(folder), options or {}, []
    if (device or dtype) and not isinstance(pipeline, str | Path):
        raise InputError("`device` and `dtype` are for loading a pipeline, and this one is loaded.")
    require_count("seed", seed, least=0)
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise InputError(f"name must be text, and not empty; got {name!r}.")
    name, prompts, used = name or name_of(pipeline), _prompts(records), _dtype_of(pipeline, device, dtype)
    # A finished folder is accepted on a device whose default dtype is another.
    chosen = dtype if isinstance(pipeline, str | Path) else used
    planned(records, name, folder, seed, options, chosen)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".generation.lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"another run is generating into {folder}.") from error
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}.") from error
    with lock:
        made = {stem(file.name) for file in files_in(folder)}
        manifest = planned(records, name, folder, seed, options, used if prompts.keys() - made else chosen)
        if prompts.keys() - made:
            if isinstance(pipeline, str | Path):
                location = locate(str(pipeline))
                if made:
                    _require_same_revision(folder, location)
                manifest = manifest.model_copy(update={"revision": location.revision})
                pipeline = _loaded(location, device, dtype)
            _require_options(pipeline, options)
            replace_text(folder / MANIFEST, manifest.model_dump_json(indent=1, exclude_none=True))
        for key, prompt in prompts.items():
            status = "kept" if key in made else _make(pipeline, prompt, folder / f"{key}.png", manifest)
            rows.append((key, status))
            progress(len(rows) / len(prompts))
    return pd.DataFrame(rows, columns=["image", "status"])
