"""The files that benchmark tools write beside a result, and that are read with it."""

import re
from pathlib import Path

_SUMMARY = "summary_lifecycle_metrics"


def stages_of(path: Path) -> list[Path]:
    """Return the stages' reports beside inference-perf's summary, which mixes their loads."""
    prefix, is_summary, suffix = path.name.partition(_SUMMARY)
    if not is_summary:
        return []
    name = re.compile(rf"{re.escape(prefix)}stage_(\d+)_lifecycle_metrics{re.escape(suffix)}")
    matches = {each: name.fullmatch(each.name) for each in path.parent.iterdir()}
    return [each for _, each in sorted((int(match[1]), each) for each, match in matches.items() if match)]


def config_beside(report: Path) -> Path:
    """Return where inference-perf writes a report's configuration."""
    prefix = re.sub(r"(summary|stage_\d+)_lifecycle_metrics.*", "", report.name)
    return report.with_name(f"{'' if prefix == report.name else prefix}config.yaml")


def requests_beside(summary: Path) -> Path:
    """Return where AIPerf lists a summary's requests."""
    prefix = summary.name.partition(".json")[0].removesuffix("_aiperf")
    return summary.with_name(f"{prefix}.jsonl")


def companions(result: Path) -> list[Path]:
    if not result.is_file():
        return []
    return [
        path
        for path in (*stages_of(result), config_beside(result), requests_beside(result))
        if path.is_file()
    ]
