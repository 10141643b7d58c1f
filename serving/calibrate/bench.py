"""The result files of `vllm bench serve`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.documents import Document
from hwbed.core.io.files import read_text
from hwbed.core.io.json_text import is_json, json_records
from hwbed.core.io.tables.binary import is_parquet, is_workbook
from hwbed.core.settings import Count, NonNegative, Positive, Whole
from hwbed.core.study import Context
from hwbed.serving.calibrate.runs import RealRun, check_run, known_keys, recorded_server
from hwbed.sim.calibration.settings import MeasuredServer, Measurement
from hwbed.sim.calibration.source import Unusable
from hwbed.sim.deployment import Engine
from hwbed.sim.traffic.requests import Traffic
from hwbed.sim.traffic.workload import Workload


class _Result(BaseModel):
    """The keys of a result file that a replay needs."""

    model_config = ConfigDict(protected_namespaces=(), allow_inf_nan=False)

    completed: Count = Field(le=10_000_000)
    duration: Positive
    total_input_tokens: Count
    total_output_tokens: Count
    mean_ttft_ms: NonNegative = 0
    mean_tpot_ms: NonNegative = 0
    mean_e2el_ms: NonNegative = 0
    p99_ttft_ms: NonNegative = 0
    p99_tpot_ms: NonNegative = 0
    model_id: str | None = None
    num_prompts: Count | None = None
    request_rate: Positive | None = None
    burstiness: Positive = Field(default=1, ge=0.001)
    max_concurrency: Count | None = None
    ramp_up_strategy: str | None = None
    input_lens: list[Whole] | None = None
    output_lens: list[Whole] | None = None
    start_times: list[float] | None = None


def is_bench_result(path: Path) -> bool:
    if is_parquet(path) or is_workbook(path):
        return False
    text = read_text(path)
    return is_json(text) and any(f'"{key}"' in text for key in ("total_output_tokens", "mean_tpot_ms"))


def read_bench(entry: Measurement, defaults: MeasuredServer, gpu: Gpu, notes: list[str]) -> Iterator[RealRun]:
    """Read each result in a file: one, or several from `--append-result`."""
    path = entry.file.path
    records = list(json_records(path, read_text(path)))
    for line, record in records:
        label, where = path.name + (f", line {line}" if len(records) > 1 else ""), f"{path}, line {line}"
        if record.get("simulated"):
            raise Unusable("hwbed simulated this result, so it is no measurement.", where=where)
        # An infinite rate sends everything at once, and an infinite burstiness means even gaps.
        for key, finite in (("request_rate", None), ("burstiness", 1e6)):
            if str(record.get(key)).lower() in ("inf", "infinity"):
                record[key] = finite
        if record.get("completed") == 0:
            if len(records) == 1:
                raise Unusable("no request completed.", where=where)
            notes.append(f"{label} is left out: no request completed.")
            continue
        result, engine = known_keys(_Result, record, where), known_keys(Engine, record, where)
        if (result.num_prompts or 0) > result.completed:
            notes.append(
                f"{label}: only {result.completed:,} of {result.num_prompts:,} requests completed. The "
                "others are not replayed."
            )
        measured = {name: value for name, value in result if name.endswith("_ms") and value}
        measured["request_throughput"] = result.completed / result.duration
        with Document({}, {(): where}).blamed():
            server = recorded_server(entry, defaults, gpu, result.model_id, engine, notes)
            run = RealRun(label, server, _traffic(result, label, notes), measured)
            check_run(run, notes)
        yield run


def _clients_set_the_pace(result: _Result) -> bool:
    """Whether the run was a closed loop. One with a rate was, if it fell short with its cap nearly full."""
    if not (result.max_concurrency and result.request_rate):
        return result.max_concurrency is not None
    served_per_s = result.completed / result.duration
    gaps = result.total_output_tokens / result.completed - 1
    latency_ms = result.mean_e2el_ms or result.mean_ttft_ms + gaps * result.mean_tpot_ms
    in_flight = served_per_s * latency_ms / 1e3  # by Little's law
    return served_per_s < 0.8 * result.request_rate and in_flight > 0.7 * result.max_concurrency


def _traffic(result: _Result, label: str, notes: list[str]) -> Traffic:
    count, starts = result.completed, None
    if result.input_lens and result.output_lens:
        lists = (result.input_lens, result.output_lens, result.start_times)
        if len({len(each) for each in lists if each}) > 1:
            raise InputError("input_lens, output_lens and start_times differ in length.")
        inputs, outputs = np.array(result.input_lens), np.array(result.output_lens)
        order = np.argsort(result.start_times or np.arange(len(inputs)), kind="stable")
        order = order[outputs[order] > 0]  # A failed request has no output.
        if len(order) != count:
            problem = f"{len(order):,} requests have output, but {count:,} completed."
            raise InputError(problem, key=("output_lens",))
        inputs, outputs = inputs[order], outputs[order]
        starts = np.array(result.start_times)[order] if result.start_times else None
    else:
        # Whole means come from fixed lengths, the default of vLLM's random data set.
        spread = 0.5 if result.total_output_tokens % count else 0.0
        if spread:
            notes.append(
                f"{label} has only totals, so lengths are drawn within 50% of their means. Save it with "
                "--save-detailed to replay the real ones."
            )
        inputs = _drawn(result.total_input_tokens, count, spread, "total_input_tokens")
        outputs = _drawn(result.total_output_tokens, count, spread, "total_output_tokens")
    if result.ramp_up_strategy and starts is None:
        raise Unusable("a run whose rate ramps up can be replayed only from its start_times.")
    if not result.ramp_up_strategy and _clients_set_the_pace(result):
        if result.request_rate:
            notes.append(f"{label} was held back by max_concurrency, so it is replayed as a closed loop.")
        return Traffic(inputs, outputs, concurrency=result.max_concurrency)
    if starts is not None:
        return Traffic(inputs, outputs, arrival_s=starts - starts[0])
    if result.request_rate is None:
        return Traffic(inputs, outputs)
    pace = {"rate": result.request_rate, "burstiness": result.burstiness}
    arrivals = Workload.model_validate({"requests": count, "input_tokens": 1, "output_tokens": 1, **pace})
    return Traffic(inputs, outputs, arrival_s=arrivals.traffic(Context()).arrival_s)


def _drawn(total: int, count: int, spread: float, purpose: str) -> Floats:
    shares = Context().rng(purpose).uniform(1 - spread, 1 + spread, count)
    ends = np.rint(np.cumsum(shares) * total / shares.sum())
    return np.asarray(np.maximum(np.diff(ends, prepend=0), 1))
