"""Stage 1: read a scenario, apply its overrides, and find its study."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hwbed import catalog
from hwbed.core.errors import InputError
from hwbed.core.io.documents import Document, read_yaml
from hwbed.core.scenario import Common, caller_document, overridden, read_common
from hwbed.core.settings import Sources
from hwbed.core.study import Study


@dataclass(frozen=True)
class Scenario:
    document: Document
    """Its keys, each with the line or option that gave it."""
    file: Path | None
    common: Common
    study: Study
    sources: Sources
    """The files that it names. They are recorded as its settings are validated."""


def read(
    source: str | Path | Mapping[str, Any], overrides: Mapping[str, Any], device: str = "auto"
) -> Scenario:
    if isinstance(source, Mapping):
        file, sources, document = None, Sources(), caller_document(source, "")
    else:
        file = catalog.find_scenario(source)
        document = read_yaml(file, is_shipped=file in catalog.shipped_scenarios().values())
        sources = Sources(file.parent)
        sources.record(file)
    document = overridden(document, overrides)
    common = read_common(document)
    with document.blamed():
        study = catalog.load_study(common.study)
    if device == "cuda" and not study.uses_device:
        raise InputError(f"the {common.study} study runs no torch model. Leave out --device cuda.")
    return Scenario(document, file, common, study, sources)
