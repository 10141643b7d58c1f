"""From a model to the checkpoint that an engine loads, and back."""

import re
from pathlib import Path

from hwbed.core.models.hub import Location, as_named
from hwbed.core.models.hub_ids import HUB_IDS
from hwbed.core.models.model import Model

SAME_SHAPES = {
    **{
        f"meta-llama/{prefix}Llama-3.1-{size}B{suffix}": f"llama-3.1-{size}b"
        for prefix in ("", "Meta-")
        for size in (8, 70)
        for suffix in ("", "-Instruct")
    },
    "meta-llama/Llama-3.3-70B-Instruct": "llama-3.1-70b",
    "mistralai/Mixtral-8x7B-v0.1": "mixtral-8x7b",
    "deepseek-ai/DeepSeek-R1": "deepseek-v3",
    "deepseek-ai/DeepSeek-R1-0528": "deepseek-v3",
    **{hub_id: name for name, hub_id in HUB_IDS.items()},
}
"""Checkpoints that have a shipped model's shapes and precision."""
_BY_ID = {hub_id.lower(): name for hub_id, name in SAME_SHAPES.items()}
_BY_NAME = {hub_id.partition("/")[2]: name for hub_id, name in _BY_ID.items()}


def checkpoint_of(model: Model) -> Location | None:
    """Return the model's folder or Hugging Face id. A config that is not in its folder has neither."""
    path = Path(model.source)
    if not path.is_absolute():
        return as_named(HUB_IDS.get(model.source, model.source)) if model.source else None
    return Location(str(path.parent)) if path.name == "config.json" else None


def shipped_as(hub_id: str) -> str | None:
    return _BY_ID.get(hub_id.lower())


def guessed_from(path: str) -> str | None:
    """Return the shipped model or the id that a folder on another machine is named after."""
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)", path):  # as in Hugging Face's cache
        hub_id = f"{cached[1]}/{cached[2]}"
        return shipped_as(hub_id) or hub_id
    name = path.rstrip("/").rpartition("/")[2].lower()
    return name if name in HUB_IDS else _BY_NAME.get(name.rpartition("--")[2])
