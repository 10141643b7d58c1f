"""Recognises a benchmark's result file by its content, and reads each result in it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from hwbed.core.io.documents import Document
from hwbed.core.io.files import read_text
from hwbed.core.io.json_text import is_json, json_records
from hwbed.core.io.tables.binary import is_parquet, is_workbook
from hwbed.serving.calibrate.results import aiperf, aiperf_requests, guidellm, inference_perf, sglang, vllm
from hwbed.serving.calibrate.results.record import BenchResult, Origin, Record
from hwbed.sim.calibration.companions import stages_of
from hwbed.sim.calibration.source import Unusable

Reader = Callable[[Record, Origin], BenchResult]
# vLLM's comes last, since other tools' results have its keys too.
_READERS: list[tuple[Callable[[Record], bool], Reader]] = [
    (guidellm.recognises, guidellm.read),
    (inference_perf.recognises, inference_perf.read),
    (aiperf.recognises, aiperf.read),
    (sglang.recognises, sglang.read),
    (vllm.recognises, vllm.read),
]
_MARKS = (*guidellm.MARKS, *inference_perf.MARKS, *aiperf.MARKS, *sglang.MARKS, *vllm.MARKS)


def read_results(path: Path, notes: list[str], *, in_folder: bool = False) -> list[BenchResult] | None:
    """Return a file's results, or None if no benchmark tool that we know wrote it.

    Of several results, one that cannot be replayed is left out with a note. `in_folder` says that the
    files beside this one are being read too, so that no run is read twice.
    """
    if is_parquet(path) or is_workbook(path):
        return None
    text = read_text(path)
    if not is_json(text) or not any(f'"{key}"' in text for key in _MARKS):
        return None
    first = next(json_records(path, text))[1]
    if aiperf_requests.is_request(first):
        problem = (
            "it lists AIPerf's requests, but not their load. It is read with its profile_export_aiperf.json."
        )
        raise Unusable(problem, where=str(path))
    if inference_perf.is_request(first):
        problem = (
            "it lists inference-perf's requests, but not their load. Give stage_N_lifecycle_metrics.json."
        )
        raise Unusable(problem, where=str(path))
    if not (_reader(first) or guidellm.benchmarks(first)):
        return None
    if inference_perf.recognises(first) and (stages := stages_of(path)):
        return (
            []
            if in_folder
            else _read_all([each for stage in stages for each in _parts(stage, read_text(stage))], notes)
        )
    return _read_all(list(_parts(path, text)), notes)


def _parts(path: Path, text: str) -> Iterator[tuple[Record, Origin]]:
    records = list(json_records(path, text))
    for index, (line, record) in enumerate(records):
        origin = Origin(path, path.name, f"{path}, line {line}")
        if len(records) > 1:
            shares_line = records[0][0] == records[-1][0]
            origin = replace(
                origin, label=f"{path.name}, " + (f"result {index + 1}" if shares_line else f"line {line}")
            )
        if record.get("simulated"):
            raise Unusable("hwbed simulated this result, so it is no measurement.", where=origin.where)
        benchmarks = guidellm.benchmarks(record)
        if len(benchmarks) <= 1:
            yield (benchmarks[0] if benchmarks else record), origin
            continue
        for number, benchmark in enumerate(benchmarks, 1):
            yield (
                benchmark,
                Origin(path, f"{origin.label}, benchmark {number}", f"{path}, benchmark {number}"),
            )


def _reader(record: Record) -> Reader | None:
    return next((read for recognises, read in _READERS if recognises(record)), None)


def _read_all(parts: list[tuple[Record, Origin]], notes: list[str]) -> list[BenchResult]:
    results, refused = [], list[tuple[Origin, Unusable]]()
    for record, origin in parts:
        try:
            with Document({}, {(): origin.where}).blamed():
                if (read := _reader(record)) is None:
                    raise Unusable("it is not a benchmark's result.")
                results.append(read(record, origin))
        except Unusable as error:
            refused.append((origin, error))
    if not results:
        raise refused[0][1]
    notes += [f"{origin.label} is left out: {error.message}" for origin, error in refused]
    return results
