"""The results of SGLang's `bench_serving`, a line for each run."""

import re
from typing import Any

from pydantic import Field

from hwbed.core.settings import Count, NonNegative, Whole
from hwbed.serving.calibrate.results.lengths import Spread, redrawn
from hwbed.serving.calibrate.results.load import Load, Sent
from hwbed.serving.calibrate.results.record import BenchResult, Fields, Origin, Record, note_failures
from hwbed.serving.calibrate.results.totals import Totals, require_totals
from hwbed.sim.calibration.source import Unusable

MARKS = ("mean_e2e_latency_ms", "median_e2e_latency_ms", "total_output_tokens_retokenized", "server_info")
_OWN_PROTOCOL = {"sglang": "sglang", "sglang-native": "sglang", "trt": "trtllm", "truss": "truss"}
_METHODS = {
    "EAGLE": "eagle",
    "EAGLE3": "eagle3",
    "NEXTN": "mtp",
    "FROZEN_KV_MTP": "mtp",
    "STANDALONE": "draft_model",
    "NGRAM": "ngram",
}
_QUANTIZATIONS = {"fp8": "fp8", "w8a8_fp8": "fp8", "modelopt_fp8": "fp8", "modelopt_fp4": "fp4"}
_KV_TYPES = {"fp8_e4m3": "fp8", "fp8_e5m2": "fp8", "bf16": "auto", "bfloat16": "auto"}


class _Rank(Fields):
    effective_max_running_requests_per_dp: Count | None = None


class _Graph(Fields):
    backend: str | None = None


class _Graphs(Fields):
    decode: _Graph = Field(default_factory=_Graph)


class _Server(Fields):
    """The answer of `/server_info`: the arguments as the server resolved them, and its state."""

    version: str = ""
    model_path: str | None = None
    tp_size: Count | None = None
    pp_size: Count | None = None
    dp_size: Count = 1
    attn_dp_size: Count = 1
    enable_dp_attention: bool = False
    ep_size: Count | None = None
    enable_ep_moe: bool = False
    max_running_requests: Count | None = None
    chunked_prefill_size: int | None = None
    max_prefill_tokens: Count | None = None
    max_total_num_tokens: Count | None = None
    context_length: Count | None = None
    page_size: Count | None = None
    quantization: str | None = None
    kv_cache_dtype: str = ""
    disable_cuda_graph: bool | None = None
    cuda_graph_config: _Graphs = Field(default_factory=_Graphs)
    disable_radix_cache: bool | None = None
    disable_overlap_schedule: bool | None = None
    stream_interval: Count | None = None
    speculative_algorithm: str | None = None
    speculative_draft_model_path: str | None = None
    speculative_num_steps: Whole | None = None
    speculative_eagle_topk: Whole = 1
    speculative_num_draft_tokens: Whole | None = None
    disaggregation_mode: str = "null"
    decode: list[Any] | None = None
    """A router in front of prefill and decode workers lists them."""
    internal_states: list[_Rank] = Field(default_factory=list)

    @property
    def attention_ranks(self) -> int:
        """Older releases count them in dp_size, which otherwise counts whole replicas."""
        return max(self.attn_dp_size, self.dp_size if self.enable_dp_attention else 1)


class _Result(Totals):
    dataset_name: str = ""
    random_input_len: Whole = 0
    random_output_len: Whole = 0
    random_range_ratio: NonNegative | None = None
    accept_length: NonNegative = 0
    server_info: _Server = Field(default_factory=_Server)


def recognises(record: Record) -> bool:
    return any(key in record for key in MARKS)


def read(record: Record, origin: Origin) -> BenchResult:
    require_totals(record, "SGLang's bench_serving writes it to its --output-file.")
    if record.get("request_rate") == "trace":
        raise Unusable("it followed a trace's times, and does not record them. Run it with --request-rate.")
    result, notes = _Result.read(record, origin.where), list[str]()
    server, label = result.server_info, origin.label
    if server.decode or server.disaggregation_mode != "null":
        raise Unusable("its server split prefill from decode, and a replay runs both on one server.")
    if server.dp_size > 1 and server.attention_ranks == 1:
        raise Unusable(
            f"it ran {server.dp_size} replicas, and a replay runs one. Benchmark with --dp-size 1."
        )
    note_failures(label, result.completed, len(result.output_lens or ()), notes)
    if "shared-prefix" in result.dataset_name and not server.disable_radix_cache:
        notes.append(f"{label} sent prompts that begin alike, but is replayed with no hits.")
    remedy = "Save it with --output-details to replay the real ones."
    sent = result.listed() or Sent(*redrawn(*_spreads(result), result.completed, label, remedy, notes))
    measured = result.measured()
    traffic = Load(result.max_concurrency, result.request_rate).traffic(sent, measured, label, notes)
    engine = _engine(server, label, notes)
    if speculation := _speculation(result, label, notes):
        engine["speculative_config"] = speculation
    stack, presumed = _stack(result)
    return BenchResult(
        label,
        origin.where,
        "SGLang's bench_serving",
        server.model_path,
        traffic,
        measured,
        stack=stack,
        stack_is_presumed=presumed,
        engine=engine,
        notes=tuple(notes),
    )


def _spreads(result: _Result) -> tuple[Spread, Spread]:
    """The random data sets draw evenly between a share of the given length and all of it."""
    inputs, outputs = result.means()
    ratio = result.random_range_ratio
    if not result.dataset_name.startswith("random") or ratio is None or ratio > 1:
        return inputs, outputs
    return _even(inputs.mean, result.random_input_len, ratio), _even(
        outputs.mean, result.random_output_len, ratio
    )


def _even(mean: float, most: int, ratio: float) -> Spread:
    # Special tokens and early ends move the mean, and can take it out of a narrow range.
    least = max(int(most * ratio), 1)
    if not least <= mean <= most:
        return Spread(mean, {0: int(mean), 100: -(-mean // 1)})
    return Spread(mean, {0: least, 100: most})


def _stack(result: _Result) -> tuple[str | None, bool]:
    """Return the stack, and whether it is only presumed."""
    server = result.server_info
    if server.version or server.tp_size:
        version = re.match(r"\d+\.\d+(\.\d+)?", server.version)
        is_release = version and version[0] != "0.0.0"  # A build from source may have no version.
        return (f"sglang-{version[0]}" if version and is_release else "sglang"), False
    if result.backend in _OWN_PROTOCOL:
        return _OWN_PROTOCOL[result.backend], False
    return result.backend.partition("-")[0] or "sglang", True


def _opposite(disabled: bool | None) -> bool | None:
    return None if disabled is None else not disabled


def _engine(server: _Server, label: str, notes: list[str]) -> dict[str, Any]:
    ranks = server.attention_ranks
    slots = server.max_running_requests and max(server.max_running_requests // ranks, 1)
    if server.internal_states:
        slots = server.internal_states[0].effective_max_running_requests_per_dp or slots
    budget = server.chunked_prefill_size  # The server has already divided it among the ranks.
    if budget is not None and budget <= 0:
        budget = server.max_prefill_tokens
    eager = server.disable_cuda_graph
    if server.cuda_graph_config.decode.backend:
        eager = server.cuda_graph_config.decode.backend == "disabled"
    if server.quantization and server.quantization not in _QUANTIZATIONS:
        notes.append(f"{label} ran with {server.quantization} weights, so give that checkpoint as the model.")
    found = {
        "max_num_seqs": slots,
        "max_num_batched_tokens": budget,
        "tensor_parallel_size": server.tp_size and server.tp_size // ranks,
        "pipeline_parallel_size": server.pp_size,
        "data_parallel_size": server.tp_size and ranks,
        "enable_expert_parallel": server.enable_ep_moe or (server.ep_size and server.ep_size > 1),
        "quantization": _QUANTIZATIONS.get(server.quantization or ""),
        "kv_cache_dtype": _KV_TYPES.get(server.kv_cache_dtype, server.kv_cache_dtype or None),
        "enforce_eager": eager,
        "max_model_len": server.context_length,
        "kv_cache_tokens": server.max_total_num_tokens,
        "block_size": server.page_size,
        "enable_prefix_caching": _opposite(server.disable_radix_cache),
        "async_scheduling": _opposite(server.disable_overlap_schedule),
        "stream_interval": server.stream_interval,
    }
    return {key: value for key, value in found.items() if value is not None}


def _speculation(result: _Result, label: str, notes: list[str]) -> dict[str, Any]:
    server = result.server_info
    if not server.speculative_algorithm:
        return {"acceptance_length": result.accept_length} if result.accept_length > 1 else {}
    method = _METHODS.get(server.speculative_algorithm.upper())
    draft = server.speculative_draft_model_path
    # The server renames NEXTN to EAGLE, and drafts with the model's own layers.
    if method == "eagle" and (not draft or draft == server.model_path or re.search(r"(?i)nextn|mtp", draft)):
        method = "mtp"
    # SGLang counts the token that the drafts follow, and vLLM does not.
    verified = server.speculative_num_draft_tokens
    tokens = verified - 1 if verified else server.speculative_num_steps
    if server.speculative_eagle_topk > 1 and method != "ngram" and server.speculative_num_steps:
        tokens = server.speculative_num_steps
        notes.append(f"{label} drafted a tree, but is replayed with one chain of {tokens} tokens.")
    found = {
        "method": method,
        "num_speculative_tokens": tokens,
        "acceptance_length": result.accept_length,
        "model": draft if method == "draft_model" else None,
    }
    return {key: value for key, value in found.items() if value}
