"""AIPerf's `profile_export.jsonl`: a line for each request, beside the summary."""

import math

from pydantic import Field

from hwbed.core.errors import InputError
from hwbed.core.io.files import read_text
from hwbed.core.io.json_text import json_records
from hwbed.core.settings import Whole
from hwbed.serving.calibrate.results.load import Sent
from hwbed.serving.calibrate.results.record import Fields, Origin, Record, Tokens
from hwbed.sim.calibration.companions import requests_beside

REMEDY = "keep beside it the profile_export.jsonl that AIPerf writes with --export-level records."


class _Length(Fields):
    value: Tokens


class _Metrics(Fields):
    input_sequence_length: _Length
    output_sequence_length: _Length


class _Metadata(Fields):
    request_start_ns: Whole = Field(lt=2**63)


class _Request(Fields):
    metadata: _Metadata
    metrics: _Metrics


def is_request(record: Record) -> bool:
    return isinstance(record.get("metadata"), dict) and "request_start_ns" in record["metadata"]


def _is_counted(record: Record) -> bool:
    if not is_request(record) or record.get("error"):
        return False
    return "warmup" not in (record["metadata"].get("benchmark_phase"), record["metadata"].get("phase_kind"))


def beside(summary: Origin, count: int, mean_output: float, notes: list[str]) -> Sent | None:
    """Return the requests of a summary, if the file beside it has the same run."""
    path = requests_beside(summary.path)
    if path == summary.path or not path.is_file():
        return None
    rows = []
    try:
        for line, record in json_records(path, read_text(path)):
            if _is_counted(record):
                request = _Request.read(record, f"{path}, line {line}")
                lengths = request.metrics.input_sequence_length, request.metrics.output_sequence_length
                rows.append((request.metadata.request_start_ns / 1e9, lengths[0].value, lengths[1].value))
    except InputError as error:
        notes.append(f"{summary.label} is read without its requests. {error}")
        return None
    if len(rows) != count or not math.isclose(sum(row[2] for row in rows), count * mean_output, rel_tol=0.01):
        notes.append(
            f"{summary.label} is read without {path.name}, whose {len(rows):,} requests are another run's."
        )
        return None
    return Sent.in_order(rows)
