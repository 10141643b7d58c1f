"""The results of `vllm bench serve`, and of the `benchmark_serving.py` before it."""

import re
from typing import Any

from pydantic import Field, Json, field_validator

from hwbed.core.settings import Count, NonNegative, Positive, Whole
from hwbed.serving.calibrate.results.lengths import redrawn
from hwbed.serving.calibrate.results.load import EVEN, Load, Sent
from hwbed.serving.calibrate.results.record import BenchResult, Fields, Origin, Record, note_failures
from hwbed.serving.calibrate.results.totals import Totals, is_infinite, require_totals

MARKS = ("total_output_tokens", "mean_tpot_ms")
_BACKENDS = {"vllm": "vllm", "sglang": "sglang", "tensorrt-llm": "trtllm"} | {
    name: name for name in ("tgi", "lmdeploy", "deepspeed-mii", "scalellm", "llama.cpp")
}
_OWN_PROTOCOL = ("tensorrt-llm", "tgi")
_SPECULATION = ("method", "model", "num_speculative_tokens", "acceptance_length", "acceptance_rates")
_RAMP = "a run whose rate ramps up can be replayed only from its start_times. Save it with --save-detailed."


class _Metadata(Fields):
    """The server's arguments, which `--metadata` saves as text."""

    max_num_seqs: Count | None = None
    max_num_batched_tokens: Count | None = None
    tensor_parallel_size: Count | None = None
    pipeline_parallel_size: Count | None = None
    data_parallel_size: Count | None = None
    enable_expert_parallel: bool | None = None
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    enforce_eager: bool | None = None
    max_model_len: Count | None = None
    gpu_memory_utilization: Positive | None = None
    kv_cache_tokens: Count | None = None
    block_size: Count | None = None
    scheduler_reserve_full_isl: bool | None = None
    enable_prefix_caching: bool | None = None
    async_scheduling: bool | None = None
    stream_interval: Count | None = None


class _Result(Totals):
    model_id: str | None = None
    date: str | int = ""
    stack: str | None = None
    vllm_version: str | float | None = None
    num_prompts: Count | None = None
    burstiness: Positive = Field(default=1, ge=0.001)
    ramp_up_strategy: str | None = None
    speculative_config: dict[str, Any] | Json[dict[str, Any]] = Field(default_factory=dict)
    spec_decode_acceptance_length: NonNegative = 0
    spec_decode_num_drafts: Whole = 0
    spec_decode_draft_tokens: Whole = 0
    spec_decode_per_position_acceptance_rates: list[NonNegative] = Field(default_factory=list)

    @field_validator("burstiness", mode="before")
    @classmethod
    def _even_gaps(cls, burstiness: object) -> object:
        return EVEN if is_infinite(burstiness) else burstiness


def recognises(record: Record) -> bool:
    return any(key in record for key in MARKS)


def read(record: Record, origin: Origin) -> BenchResult:
    require_totals(record, "`vllm bench serve --save-result` writes it for a model that generates text.")
    result, notes = _Result.read(record, origin.where), list[str]()
    note_failures(origin.label, result.completed, result.num_prompts or 0, notes)
    remedy = "Save it with --save-detailed to replay the real ones."
    sent = result.listed() or Sent(*redrawn(*result.means(), result.completed, origin.label, remedy, notes))
    irregular = _RAMP if result.ramp_up_strategy else None
    load = Load(result.max_concurrency, result.request_rate, result.burstiness, irregular=irregular)
    measured = result.measured()
    traffic = load.traffic(sent, measured, origin.label, notes)
    engine = _Metadata.read(record, origin.where).model_dump(exclude_none=True)
    if engine.get("kv_cache_dtype") in ("fp8_e4m3", "fp8_e5m2"):
        engine["kv_cache_dtype"] = "fp8"
    if speculation := _speculation(result):
        engine["speculative_config"] = speculation
    stack, presumed = _stack(result)
    return BenchResult(
        origin.label,
        origin.where,
        "vllm bench serve",
        result.model_id,
        traffic,
        measured,
        stack=stack,
        stack_is_presumed=presumed,
        engine=engine,
        notes=tuple(notes),
    )


def _stack(result: _Result) -> tuple[str | None, bool]:
    """Return the stack, and whether it is only presumed."""
    if result.stack and re.match(r"vllm|sglang|trtllm", result.stack):  # The key may mean something else.
        return result.stack, False
    if version := re.search(r"\d+\.\d+(\.\d+)?", str(result.vllm_version)):
        return f"vllm-{version[0]}", False
    if result.spec_decode_acceptance_length:  # It comes from counters that only vLLM exports.
        engine, presumed = "vllm", False
    elif result.backend in _BACKENDS:
        engine, presumed = _BACKENDS[result.backend], result.backend not in _OWN_PROTOCOL
    else:
        return None, False
    date = re.match(r"(20\d\d)-?(0[1-9]|1[0-2])", str(result.date))
    return (f"{engine}-{date[1]}-{date[2]}" if date else engine), presumed


def _speculation(result: _Result) -> dict[str, Any]:
    found = {key: value for key, value in result.speculative_config.items() if key in _SPECULATION}
    if str(found.get("method")).endswith("_mtp"):
        found["method"] = "mtp"
    if not result.spec_decode_acceptance_length:
        return found
    found = {key: value for key, value in found.items() if not key.startswith("acceptance")}
    if rates := result.spec_decode_per_position_acceptance_rates:
        return found | {"num_speculative_tokens": len(rates), "acceptance_rates": rates}
    if result.spec_decode_num_drafts:
        # Rounded up, since a draft is cut short near the end of its request.
        found.setdefault(
            "num_speculative_tokens", -(-result.spec_decode_draft_tokens // result.spec_decode_num_drafts)
        )
    return found | {"acceptance_length": result.spec_decode_acceptance_length}
