"""A stack is one release of a serving engine: its defaults, and its rules for scheduling and memory."""

import functools
import json
import re
from dataclasses import dataclass
from importlib import resources
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator

from hwbed.core.errors import InputError, suggest
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.documents import inline
from hwbed.sim.stacks import static_fraction

Engine = Literal["vllm", "sglang", "trtllm"]
Sizing = Literal["estimated", "estimated-with-graphs", "measured", "static-fraction", "free-fraction"]
Kernel = Literal["flash-attention-2", "flash-attention-3", "separate"]
Tier = TypeVar("Tier", bound=tuple[Any, ...])

DEFAULT_STACK = "vllm"
ENGINES: dict[str, str] = {"vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM"}

_NAME = re.compile(
    r"(?P<engine>vllm|sglang|trt-?llm|tensorrt[-_]?llm)"
    r"((-| |==)v?((?P<month>\d{4}-(0[1-9]|1[0-2]))"
    r"|(?P<version>\d{1,3}\.\d{1,3}(\.\d{1,3})?)(\.\d+)?(\.?(rc|post|dev)\d+)*(\+[\w.]+)?))?",
    re.ASCII,
)


@dataclass(frozen=True, kw_only=True)
class Stack:
    """The rules of one release. Fields that are also `engine` settings hold their defaults."""

    name: str
    engine: Engine
    title: str
    version: str
    """The listed release whose rules these are: 0.13 for `vllm-2025-12`."""
    release: tuple[int, ...]
    """The numbers of the version in the name, which may come between two listed ones, or else of that."""
    month: str
    """The month in the name, or else that release's."""
    notes: tuple[str, ...]

    # Scheduling
    batch_tiers: tuple[tuple[float, int | None, int], ...]
    """From so many GiB of memory on: the slots, and the token budget."""
    small_batch_capabilities: tuple[float, ...]
    """GPUs of these compute capabilities take the first tier, whatever their memory."""
    limits_span_ranks: bool
    """The budget, and slots that the user gives, are divided among data-parallel ranks."""
    block_size: int
    stream_interval: int
    pipeline_least_tokens: int
    """A pipeline's step takes at most its share of the waiting prompts, or this if more. 0 is no cap."""
    enable_prefix_caching: bool
    hybrid_prefix_caching: bool
    """The same default for models with recurrent layers."""
    enable_chunked_prefill: bool
    async_scheduling: bool
    prefill_first: bool
    """A prefill batch runs alone, and decodes wait for it."""
    scheduler_reserve_full_isl: bool
    reserved_output_tokens: int
    """Admission sets aside a share of each request's remaining output, counted up to this many tokens."""
    reserve_start: float
    reserve_floor: float
    reserve_steps: int
    """That share falls from `reserve_start` to `reserve_floor` in this many steps."""

    # Memory
    gpu_memory_utilization: float | None
    """None where `static_fraction` derives it."""
    sizing: Sizing
    fraction_rule: static_fraction.Rule = "by-chunk"
    amd_fraction_scale: float = 1.0
    sampler_sorts: bool
    """The trial run sorts the vocabulary for every slot, which more than doubles its peak memory."""
    counts_link_buffers: bool
    """The buffers that NCCL allocates as it starts count against the memory that the engine may use."""
    counts_context: bool = False
    """So does the CUDA context."""
    triton_keeps_scales: bool = False
    """Under Triton's MXFP4 kernels, the checkpoint's scales stay in memory beside their rearranged copy."""
    triton_input_tile: int = 64
    """Those kernels round each matrix's inputs up to a multiple of this."""
    refines_expert_blocks: bool = False
    """A split may cut the experts' FP8 blocks, whose scales are then repeated on a finer grid."""
    fp8_kv_by_default: tuple[tuple[str, str], ...] = ()
    """The pairs of a model type and a GPU architecture for which `kv_cache_dtype: auto` means FP8."""
    refuses_long_max_model_len: bool
    """Start-up fails if one request of that length does not fit. Other engines shorten it."""
    yarn_extends: bool
    """The default length is YaRN's factor times the original length."""
    logs_kv_by_length: bool
    """The logged KV size is `max_model_len` times the requests of that length that fit."""
    counts_batches_in_flight: bool = False
    """At start-up a sliding layer is given room for the token budget of every batch in flight."""
    windows_save_memory: bool
    chunks_save_memory: bool
    pads_kv_groups: bool
    kv_group_slack: float = 1.0
    """A group is as large as the rarest kind of layer, or the commonest if under this many times as many."""

    # Kernels
    graph_tiers: tuple[tuple[float, int, int], ...]
    """From so many GiB on: the most decode tokens in a graph, on under four GPUs and on four or more."""
    graph_tokens_per_slot: int
    graphs_cover_given_seqs: bool = False
    blackwell_graph_tokens: int = 0
    """Replaces the tiers on data-centre Blackwell."""
    blackwell_graphs_all_steps: bool = False
    """There, prefills reach that size however few the slots."""
    prefill_graphs: Literal["none", "as-decodes", "whole-chunk"]
    latent_graph_tokens: int = 0
    """Caps a whole chunk's graph for models with latent attention."""
    pads_graphs: bool
    flash_2_architectures: tuple[str, ...]
    flash_3_architectures: tuple[str, ...]
    all_to_all_architectures: tuple[str, ...]

    def reaches(self, version: str) -> bool:
        """Say whether this is that release or a later one."""
        return self.release >= _numbers(version)

    def batch_defaults(self, gpu: Gpu) -> tuple[int | None, int]:
        """Return `max_num_seqs` and `max_num_batched_tokens`. For None, see `derived_seqs`."""
        capability = gpu.compute_capability or gpu.arch.compute_capabilities[0]
        small = capability in self.small_batch_capabilities
        _, seqs, tokens = self.batch_tiers[0] if small else _tier(self.batch_tiers, gpu)
        return seqs, tokens

    def derived_seqs(self, kv_cache_tokens: int, max_model_len: int) -> int:
        """Return SGLang's slots for one rank with this KV capacity."""
        estimated = min(max(512 * kv_cache_tokens // max_model_len, 2048), 4096)
        return max(min(estimated, kv_cache_tokens // 2), 1)

    def static_fraction(
        self,
        gpu: Gpu,
        chunk_tokens: int,
        tensor: int = 1,
        pipeline: int = 1,
        data: int = 1,
        *,
        latent: bool = False,
        given_seqs: int | None = None,
    ) -> float:
        """Return SGLang's default share of memory for weights and KV. The chunk is that of all ranks."""
        memory_mib, gpus = gpu.memory_bytes / 2**20, tensor * data * pipeline
        if self.fraction_rule == "by-gpus":
            return static_fraction.by_gpus(tensor * data)
        if self.fraction_rule == "by-memory":
            return static_fraction.by_memory(memory_mib, gpus, data)
        decodes = given_seqs if self.graphs_cover_given_seqs else None
        graphs_mib = static_fraction.decode_graphs_mib(
            decodes or self._graph_tokens(gpu, tensor * data), data
        )
        if self._graphs_whole_chunks(gpu):
            graphs_mib += static_fraction.prefill_graphs_mib(chunk_tokens, latent)
        return static_fraction.by_chunk(memory_mib, gpus, chunk_tokens, graphs_mib)

    def fraction_scale(self, gpu: Gpu, max_model_len: int) -> float:
        """Return what multiplies the static fraction, even a given one, to leave room for AMD's kernels."""
        return self.amd_fraction_scale if gpu.arch.vendor == "amd" and max_model_len > 8192 else 1.0

    def graph_sizes(
        self, gpu: Gpu, max_num_seqs: int, tensor: int = 1, *, seqs_given: bool = False, latent: bool = False
    ) -> tuple[int, int]:
        """Return the most tokens that run in a CUDA graph: in a step of decodes, and in one with prefill.

        With speculation, multiply `max_num_seqs` by the tokens of a decode. `seqs_given` says that the user
        set it, and `latent` that the model has latent attention.
        """
        most = self._graph_tokens(gpu, tensor)
        if self.blackwell_graphs_all_steps and gpu.arch.name == "blackwell":
            return min(max_num_seqs, most), most
        decodes = min(self.graph_tokens_per_slot * max_num_seqs, most)
        if seqs_given and self.graphs_cover_given_seqs:
            decodes = max_num_seqs
        if self._graphs_whole_chunks(gpu):
            _, chunk = self.batch_defaults(gpu)
            return decodes, min(chunk, self.latent_graph_tokens) if latent else chunk
        return decodes, decodes if self.prefill_graphs == "as-decodes" else 0

    def all_to_all(self, gpu: Gpu) -> bool:
        """Say whether data-parallel ranks send tokens only to their experts, or else gather them all."""
        return gpu.arch.name in self.all_to_all_architectures

    def attention_kernel(self, gpu: Gpu, *, fp8_kv: bool = False, sinks: bool = False) -> Kernel:
        """Return how attention runs in a step that has both phases.

        FlashAttention 2 takes neither FP8 KV nor sinks. Those go to FlashInfer, or to Triton's unified
        kernel. That is one launch, but its tiles are the same whatever shares the step, so a decode costs
        no more beside a prefill. It therefore counts as separate.
        """
        if gpu.arch.name in self.flash_3_architectures:
            return "flash-attention-3"
        if gpu.arch.name in self.flash_2_architectures and not (fp8_kv or sinks):
            return "flash-attention-2"
        return "separate"

    def _graph_tokens(self, gpu: Gpu, tensor: int) -> int:
        if self.blackwell_graph_tokens and gpu.arch.name == "blackwell":
            return self.blackwell_graph_tokens
        _, on_few, on_many = _tier(self.graph_tiers, gpu)
        return on_few if tensor < 4 else on_many

    def _graphs_whole_chunks(self, gpu: Gpu) -> bool:
        return self.prefill_graphs == "whole-chunk" and gpu.arch.vendor == "nvidia"


def _tier(tiers: tuple[Tier, ...], gpu: Gpu) -> Tier:
    return [tier for tier in tiers if gpu.memory_bytes >= tier[0] * 2**30][-1]


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


@functools.cache
def releases(engine: str) -> tuple[dict[str, Any], ...]:
    """Return an engine's entries, oldest first. Each is JSON, as a YAML parser would slow every command."""
    text = resources.files("hwbed.sim.stacks").joinpath(f"{engine}.yaml").read_text(encoding="utf-8")
    entries = re.sub(r"(?m)^#.*", "", text).split("\n- ")[1:]
    return tuple({rule: _frozen(value) for rule, value in json.loads(entry).items()} for entry in entries)


def _numbers(version: str) -> tuple[int, ...]:
    """Return (0, 11) for both 0.11 and 0.11.0."""
    numbers = tuple(map(int, version.split(".")))
    return numbers[:2] if numbers[2:] == (0,) else numbers


def _parts(name: str) -> tuple[str, str | None, str | None]:
    """Return the engine, and the version or the month, that a name gives."""
    match = _NAME.fullmatch(name.strip().lower())
    if match is None:
        engine = re.split(r"[-= ]", name.lower())[0]
        hint = "" if engine in ENGINES else f"{suggest(engine, ENGINES)} "
        raise InputError(
            f"unknown stack '{inline(name)}'. {hint}A version or a month may follow the engine, "
            "as in vllm-0.11 or sglang-2025-10."
        )
    engine = match["engine"] if match["engine"] in ENGINES else "trtllm"
    version = ".".join(map(str, _numbers(match["version"]))) if match["version"] else None
    return engine, version, match["month"]


@functools.cache
def load_stack(name: str) -> Stack:
    """Return the newest release of an engine, or the one that a version or a month names.

    A series, such as sglang-0.5, is its first release. A month is the last release up to its end.
    """
    engine, version, month = _parts(name)
    known, title = releases(engine), ENGINES[engine]
    first, newest = known[0], known[-1]
    if month:
        label, full_title, is_later = month, f"{title} of {month}", month > newest["month"]
        reached = [entry for entry in known if entry["month"] <= month]
    else:
        label = version or newest["version"]
        full_title, is_later = f"{title} {label}", _numbers(label)[:2] > _numbers(newest["version"])[:2]
        reached = [entry for entry in known if _numbers(entry["version"]) <= _numbers(label)]
    if not reached:
        raise InputError(
            f"{full_title} is older than hwbed simulates. "
            f"The oldest is {engine}-{first['version']}, of {first['month']}."
        )
    rules = {rule: value for entry in reached for rule, value in entry.items()}
    if not month and not is_later and _numbers(label)[:2] != _numbers(rules["version"])[:2]:
        raise InputError(
            f"{title} has no release {label}. The last before it is {engine}-{rules['version']}."
        )
    note = f"{full_title} is newer than hwbed knows, so it takes the rules of {title} {newest['version']}."
    rules |= {
        "name": f"{engine}-{label}",
        "engine": engine,
        "title": full_title,
        "release": _numbers(version or rules["version"]),
        "month": month or rules["month"],
    }
    return Stack(**rules, notes=(note,) if is_later else ())


def _stack_name(value: Any) -> str:
    return load_stack(value if isinstance(value, str) else inline(value)).name


StackName = Annotated[str, BeforeValidator(_stack_name)]
