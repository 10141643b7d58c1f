"""The studies and scenarios that can be named."""

import functools
import sys
from importlib import metadata, resources
from pathlib import Path
from typing import TYPE_CHECKING

from hwbed.core.collector import loading
from hwbed.core.errors import InputError, suggest

if TYPE_CHECKING:
    from hwbed.core.study import Study


def studies() -> dict[str, metadata.EntryPoint]:
    folders = [Path(each).absolute() for each in sys.path if Path(each).exists()]
    return dict(_installed(tuple((each, each.stat().st_mtime_ns) for each in folders)))


@functools.lru_cache(maxsize=4)
def _installed(folders: object) -> list[tuple[str, metadata.EntryPoint]]:
    """This reads every installed package's record, so it is kept until a folder on the path changes."""
    return sorted((entry.name, entry) for entry in metadata.entry_points(group="hwbed.studies"))


def load_study(name: str) -> "Study":
    known = studies()
    if name not in known:
        raise InputError(f"unknown study '{name}'. {suggest(name, known)}", key=("study",))
    with loading():
        study: Study = known[name].load()
    return study


def shipped_scenarios() -> dict[str, Path]:
    folder = Path(str(resources.files("hwbed.scenarios")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_scenario(name: str | Path) -> Path:
    shipped = shipped_scenarios()
    if Path(name).is_file():
        return Path(name)
    if str(name) not in shipped:
        raise InputError(f"'{name}' is neither a file nor a shipped scenario. {suggest(name, shipped)}")
    return shipped[str(name)]
