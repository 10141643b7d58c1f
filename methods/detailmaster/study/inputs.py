"""Loads what the study's settings name: records, captioned pictures and models."""

from collections.abc import Sequence
from typing import Any

from hwbed.core.errors import about
from hwbed.core.io.code_setting import Code
from hwbed.core.io.tables.reader import Layout, read_table, value_text
from hwbed.core.io.user_code import digest_of
from hwbed.core.study import Context
from hwbed.methods.detailmaster.construction import Captioned
from hwbed.methods.detailmaster.default_judge import JUDGE
from hwbed.methods.detailmaster.detectors import BlipMatcher, OwlDetector
from hwbed.methods.detailmaster.judges import VisionJudge
from hwbed.methods.detailmaster.panel import require_model
from hwbed.methods.detailmaster.pretrained import Pretrained
from hwbed.methods.detailmaster.records import Record, read_records
from hwbed.methods.detailmaster.scenes import Scene, random_scenes
from hwbed.methods.detailmaster.study.settings import Captions, DetailMaster

_LAYOUTS = [
    Layout("captions", ("image", "caption")),
    Layout("an image folder's metadata", ("file_name", "text")),
    Layout("DOCCI", ("image_file", "description")),
]
_TYPES = {"detector": ("owlvit",), "judge": (), "matcher": ("blip",)}


def records_of(settings: DetailMaster, context: Context) -> list[Record]:
    if settings.benchmark:
        return read_records(context.path(settings.benchmark))
    return [scene.faithful() for shapes in (2, 4) for scene in random_scenes(20, shapes, shapes)]


def captioned(settings: Captions, context: Context, scenes: Sequence[Scene]) -> list[Captioned]:
    if not settings.captions:
        return [Captioned(f"{scene.name}.png", scene.picture(), scene.caption) for scene in scenes]
    table = read_table(context.path(settings.captions), _LAYOUTS)
    folder, sources = settings.folder or table.path.parent, []
    for row, values in enumerate(zip(*(table.columns[name] for name in table.layout.required), strict=True)):
        name, caption = map(value_text, values)
        if not (folder / name).is_file():
            problem = f"is '{name}', and {folder} has no such file. `construction.folder` says where to look."
            raise table.error(table.layout.required[0], row, problem)
        sources.append(Captioned((folder / name).name, folder / name, caption))
    return sources


def _is_read_to_price(role: str, model: object) -> bool:
    return role != "matcher" and model != JUDGE


def require_models(settings: DetailMaster, *, named: bool, needs_weights: bool = True) -> None:
    """Refuse an absent or wrong model, without loading its weights."""
    if not settings.uses_models:
        return
    for role, types in _TYPES.items():
        if (chosen := getattr(settings, role)) and (needs_weights or _is_read_to_price(role, chosen.model)):
            with about(role):
                if isinstance(chosen.model, Code):
                    require_model(role, chosen.model.load(), named=named)
                else:
                    Pretrained(chosen.model).require_type(role, *types)


class _FromFile:
    """A user's model, under a name that changes when its file or a neighbour does."""

    def __init__(self, code: Code) -> None:
        digest = digest_of(code.path)
        self._model = code.load()
        self.name = f"{getattr(self._model, 'name', '')} ({code.name} in {digest})"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def models(settings: DetailMaster, device: str) -> dict[str, Any]:
    loaded: dict[str, Any] = {"matcher": None}
    kinds: dict[str, Any] = {"detector": OwlDetector, "judge": VisionJudge, "matcher": BlipMatcher}
    for role, kind in kinds.items():
        if chosen := getattr(settings, role):
            own = isinstance(chosen.model, Code)
            loaded[role] = _FromFile(chosen.model) if own else kind(**dict(chosen), device=device)
    return loaded
