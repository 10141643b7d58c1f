"""Stage 5: write the results' files, and decide what becomes of the run that was in the folder."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from hwbed.core.io.csv_writer import csv_bytes
from hwbed.report.page import render
from hwbed.results import ALL_FAILED, NOT_SUMMARIZED, Results
from hwbed.storage.result_folder import RECORD, ResultFolder


def store(results: Results, folder: ResultFolder, jobs: int = 1) -> Results:
    """Write the results, and return them with the place that they went to."""
    contents, record = _files(results, jobs)
    path, earlier, notices = folder.path, folder.record, []
    if earlier and _is_setback(record, earlier):
        aside = folder.write_failed(contents)
        notice = f"{path} still holds the earlier results. This run failed, and its files are in {aside}"
        return replace(results, folder=aside, notices=[notice])
    if earlier and not _is_remade(earlier, record):
        notices.append(f"The results that were in {path} are now in {folder.keep_earlier()}")
    renamed = folder.replace_results(contents, record["sha256"], record["inputs"])
    notices += [f"Your {old} was in the way, and is now {new}" for old, new in renamed.items()]
    folder.resume_log.is_spent = not results.failures
    return replace(results, folder=path, notices=notices)


def _has_results(record: Mapping[str, Any]) -> bool:
    return record.get("conclusion") not in (ALL_FAILED, NOT_SUMMARIZED)


def _is_setback(record: Mapping[str, Any], earlier: Mapping[str, Any]) -> bool:
    """Return whether a run has no results where the earlier had, or failures where it had none.

    A failed check is no setback. It is a whole result, such as that a kernel is wrong.
    """
    if not _has_results(record):
        return _has_results(earlier)
    return bool(record["failures"]) and not earlier.get("failures")


def _is_remade(earlier: Mapping[str, Any], record: Mapping[str, Any]) -> bool:
    """Return whether a run holds all that the earlier one did. A measured time is never made again."""
    if earlier.get("conclusion") == ALL_FAILED:
        return True
    if earlier.get("digest") != record["digest"]:
        return False
    if earlier.get("failures"):
        return bool(record["resumed_cells"] >= earlier["finished_cells"])
    drawn = ("report.html", "figures/")
    data = {name: digest for name, digest in earlier["sha256"].items() if not name.startswith(drawn)}
    return bool(data.items() <= record["sha256"].items())


def _files(results: Results, jobs: int) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Return each file's content, and what run.json holds."""
    from hwbed.report.images import images

    tables = {"summary.csv": results.summary, "claims.csv": results.claims}
    tables |= {f"tables/{name}.csv": table for name, table in (results.overview | results.tables).items()}
    contents = {name: csv_bytes(table) for name, table in tables.items()} | results.files
    contents |= images(results, jobs)
    pictures = [contents[f"figures/{chart.name}.png"] for chart in results.charts]
    contents["report.html"] = render(results, pictures).encode()
    record = results.record | {
        "basis": results.basis,
        "bases": results.bases,
        "headline": results.headline,
        "card": results.card,
        "conclusion": results.conclusion,
        "warnings": results.warnings,
        "failures": results.failures,
        "files": [RECORD, *contents],
        "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()},
    }
    contents[RECORD] = to_json(record, indent=1)
    return contents, record
