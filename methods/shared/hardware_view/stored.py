"""An earlier run's experiment, read back so that a new GPU or price does not run it again."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from hwbed.core.claims import Claim
from hwbed.core.errors import InputError
from hwbed.core.io.documents import inline, read_json
from hwbed.core.io.tables.reader import Layout, read_table, value_text
from hwbed.core.settings import Sources

RECORD = "experiment.json"
"""What a run that took its experiment from another keeps of that one's run.json."""
FINDING = "The experiment's finding"
"""Its label on the report's card."""
_LAYOUT = Layout("claims", ("kind", "statement", "expected", "measured", "verdict"), ("role",))
_ALLOWED = {"kind": ("check", "claim"), "verdict": ("holds", "fails", "inconclusive")}


@dataclass(frozen=True)
class StoredExperiment:
    folder: Path
    claims: tuple[Claim, ...]
    record: dict[str, Any]
    """Its `scenario`, and its `finding` in a sentence. It is empty for a folder with claims.csv alone."""


def _claims(path: Path) -> tuple[Claim, ...]:
    table = read_table(path, [_LAYOUT])
    names = [field.name for field in fields(Claim) if field.name in table.columns]
    claims = []
    for row, values in enumerate(zip(*(table.columns[name] for name in names), strict=True)):
        # The writer puts an apostrophe before what a spreadsheet would take for a formula.
        texts: dict[str, Any] = {
            name: value_text(value).removeprefix("'") for name, value in zip(names, values, strict=True)
        }
        for name, allowed in _ALLOWED.items():
            if texts[name] not in allowed:
                raise table.error(name, row, f"is '{texts[name]}', which is none of {', '.join(allowed)}.")
        claims.append(Claim(**texts))
    return tuple(claims)


def _record(folder: Path) -> dict[str, Any]:
    path = next((folder / name for name in (RECORD, "run.json") if (folder / name).is_file()), None)
    if path is None:
        return {}
    record = read_json(path, lines=False).data
    if not isinstance(record.get("scenario"), dict):
        raise InputError(f"{path} is not from an hwbed run.")
    if record.get("failures"):
        raise InputError(f"the run in {folder} had failures, so its experiment is incomplete.")
    # The release's runs, whose headline is the finding, have no such card.
    finding = record.get("finding") or (record.get("card") or {}).get(FINDING) or record.get("headline")
    return {"scenario": record["scenario"], "finding": str(finding or "")}


def _setting(value: Any, info: ValidationInfo) -> StoredExperiment:
    if isinstance(value, StoredExperiment):
        return value
    if not isinstance(value, str | Path):
        raise InputError(f"expected the folder of an earlier run; got {inline(value)}.")
    sources = Sources.of(info)
    folder = sources.path(value)
    if not (folder / "claims.csv").is_file():
        raise InputError(f"{folder} has no claims.csv. Give the folder that an earlier run wrote.")
    # No cell reads these files, and the new run may replace them, so they are not among its inputs.
    return sources.once(
        "experiment",
        str(folder),
        lambda: StoredExperiment(folder, _claims(folder / "claims.csv"), _record(folder)),
    )


ExperimentSetting = Annotated[
    StoredExperiment, PlainValidator(_setting), PlainSerializer(lambda stored: str(stored.folder))
]
