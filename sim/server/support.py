"""Which mixes of a model, a GPU and settings each release starts. A mix that is not listed starts on all.

vLLM's and SGLang's rows were read from their wheels. TensorRT-LLM's are recalled, and not checked.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hwbed.core.errors import InputError, Key
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.model import Model
from hwbed.sim.cost.placement import Placement
from hwbed.sim.server.settings import Engine
from hwbed.sim.stacks.stack import Stack, load_stack

NEVER = ""
_QUANTIZATION, _KV = ("engine", "quantization"), ("engine", "kv_cache_dtype")
_STAGES, _DATA = ("engine", "pipeline_parallel_size"), ("engine", "data_parallel_size")
_METHOD, _ASYNC = ("engine", "speculative_config", "method"), ("engine", "async_scheduling")
_ADA, _HOPPER, _BLACKWELL = 8.9, 9.0, 10.0
_EAGLE3_IN_STAGES = (
    *("llama", "mistral", "llama4_text", "qwen2", "qwen3", "qwen3_vl_text", "qwen3_vl_moe_text"),
    *("gpt_oss", "gemma4_text", "deepseek_v4", "deepseek_ref", "kimi_linear", "minimax_m3"),
)
"""In vLLM, only these model types pass the states that an EAGLE-3 head reads from stage to stage."""
_WHOLE_IN_SGLANG = ("gemma2", "gemma3_text", "llama4_text", "qwen3_next", "mimo")


class Asked(NamedTuple):
    gpu: Gpu
    model: Model
    engine: Engine
    placement: Placement

    def below(self, capability: float) -> bool:
        """Say whether the GPU is NVIDIA's, and older than this."""
        arch = self.gpu.arch
        own = self.gpu.compute_capability or arch.compute_capabilities[-1]
        return arch.vendor == "nvidia" and own < capability

    def stores(self, *formats: str) -> bool:
        return any(matrix.precision.name in formats for matrix in self.model.matrices())

    @property
    def method(self) -> str:
        return self.engine.speculative_config.method if self.engine.speculative_config else ""

    @property
    def has_stages(self) -> bool:
        return self.placement.stages > 1

    @property
    def has_fp8_kv(self) -> bool:
        return self.placement.kv_bytes == 1

    @property
    def is_latent(self) -> bool:
        return any(each.kind == "latent" for _, each in self.model.attentions())

    @property
    def is_sparse_latent(self) -> bool:
        return any(each.kind == "latent" and each.top_keys for _, each in self.model.attentions())


class Rule(NamedTuple):
    what: str
    """Follows "vLLM 0.11 does not start". It may name the {model}, the {gpu} and the {method}."""
    applies: Callable[[Asked], bool]
    since: Mapping[str, str]
    """For each engine that has lacked it, the first release that starts it, or NEVER."""
    key: Key
    remedy: str


_HARDWARE = (
    Rule(
        "on {gpu}, since it runs only on NVIDIA's GPUs",
        lambda asked: asked.gpu.arch.vendor == "amd",
        {"trtllm": NEVER},
        ("stack",),
        "Use vllm or sglang",
    ),
    Rule(
        "NVFP4 weights on {gpu}, which has no FP4 arithmetic",
        lambda asked: asked.below(_BLACKWELL) and asked.stores("nvfp4"),
        {"sglang": "0.5.13", "trtllm": NEVER},
        _QUANTIZATION,
        "Use FP8, a Blackwell GPU, or vllm",
    ),
    Rule(
        "NVFP4 weights on {gpu} except by slow emulation, which hwbed does not simulate",
        lambda asked: asked.gpu.arch.name == "cdna3" and asked.stores("nvfp4"),
        {"vllm": NEVER, "sglang": NEVER},
        _QUANTIZATION,
        "Use FP8",
    ),
    Rule(
        "ModelOpt's FP8 checkpoints on {gpu}",
        lambda asked: asked.model.quantization == "modelopt" and asked.below(_ADA),
        {"vllm": "0.27", "sglang": NEVER},
        ("model",),
        "Use the 16-bit checkpoint, or a GPU with FP8 arithmetic",
    ),
    Rule(
        "ModelOpt's FP8 checkpoints on {gpu}",
        lambda asked: asked.model.quantization == "modelopt" and asked.gpu.arch.name == "cdna3",
        {"vllm": "0.21", "sglang": NEVER},
        ("model",),
        "Use the 16-bit checkpoint with engine.quantization: fp8",
    ),
    Rule(
        "FP8 experts on {gpu}, which has no FP8 arithmetic",
        lambda asked: (
            asked.below(_ADA)
            and any(each.matrices[-1].precision.name == "fp8" for _, each in asked.model.routed())
        ),
        {"sglang": NEVER},
        _QUANTIZATION,
        "Use 16-bit weights, or vllm",
    ),
    Rule(
        "FP8 weights on {gpu}, which has no FP8 arithmetic",
        lambda asked: asked.below(_ADA) and asked.stores("fp8"),
        {"trtllm": NEVER},
        _QUANTIZATION,
        "Use 16-bit weights, or vllm",
    ),
    Rule(
        "MXFP4 weights on {gpu}",
        lambda asked: asked.below(8.0) and asked.stores("mxfp4"),
        {"vllm": NEVER, "sglang": NEVER, "trtllm": NEVER},
        ("gpu",),
        "Use Ampere or newer",
    ),
)
_ATTENTION = (
    Rule(
        "{model}'s sparse attention on {gpu}",
        lambda asked: asked.below(_HOPPER) and asked.is_sparse_latent,
        {"vllm": NEVER, "sglang": NEVER, "trtllm": NEVER},
        ("gpu",),
        "Use Hopper, Blackwell or an AMD GPU",
    ),
    Rule(
        "{model}'s sparse attention on {gpu}",
        lambda asked: asked.gpu.arch.name == "blackwell-rtx" and asked.is_sparse_latent,
        {"vllm": "0.24"},
        ("gpu",),
        "Use a data-centre GPU",
    ),
    Rule(
        "an FP8 KV cache on {gpu}, which has no FP8 arithmetic",
        lambda asked: asked.has_fp8_kv and asked.below(_ADA),
        {"trtllm": NEVER},
        _KV,
        "Set it to bfloat16",
    ),
    Rule(
        "an FP8 KV cache for {model} on {gpu}: its attention needs Triton, whose FP8 needs Ada or newer",
        lambda asked: (
            asked.has_fp8_kv
            and asked.below(_ADA)
            and (asked.below(8.0) or asked.is_latent or any(it.sinks for _, it in asked.model.attentions()))
        ),
        {"vllm": NEVER},
        _KV,
        "Set it to bfloat16",
    ),
    Rule(
        "an FP8 KV cache for {model}'s latent attention on {gpu}",
        lambda asked: (
            asked.has_fp8_kv and asked.gpu.arch.name in ("ada", "blackwell-rtx") and asked.is_latent
        ),
        {"vllm": "0.18"},
        _KV,
        "Set it to bfloat16",
    ),
)
_SPLITS = (
    Rule(
        "{model} in a pipeline",
        lambda asked: asked.has_stages and asked.model.model_type in _WHOLE_IN_SGLANG,
        {"sglang": NEVER},
        _STAGES,
        "Raise engine.tensor_parallel_size in its place, or use vllm",
    ),
    Rule("a pipeline", lambda asked: asked.has_stages, {"sglang": "0.4.7"}, _STAGES, "Leave this out"),
    Rule(
        "data-parallel ranks of several GPUs each",
        lambda asked: asked.placement.data > 1 and asked.placement.tensor > 1,
        {"trtllm": NEVER},
        _DATA,
        "Set engine.tensor_parallel_size to 1, and give each GPU a rank",
    ),
    Rule(
        "{model} with more experts on some GPUs than on others",
        lambda asked: (
            asked.placement.expert_parallel and asked.model.expert_count % asked.placement.stage_gpus > 0
        ),
        {"sglang": NEVER, "trtllm": NEVER},
        ("engine", "enable_expert_parallel"),
        "Use a number of GPUs that divides the experts",
    ),
)
_SPECULATION = (
    Rule(
        "a separate draft model",
        lambda asked: asked.method == "draft_model",
        {"vllm": "0.15", "sglang": "0.5.2"},
        _METHOD,
        "Use eagle3",
    ),
    Rule("n-gram drafts", lambda asked: asked.method == "ngram", {"sglang": "0.5.3"}, _METHOD, "Use eagle3"),
    Rule("the first EAGLE", lambda asked: asked.method == "eagle", {"trtllm": NEVER}, _METHOD, "Use eagle3"),
    Rule(
        "speculation by {method} in a pipeline",
        lambda asked: asked.has_stages and asked.method in ("eagle", "eagle3", "draft_model"),
        {"vllm": "0.30", "sglang": NEVER, "trtllm": NEVER},
        _STAGES,
        "Leave out this or engine.speculative_config",
    ),
    Rule(
        "speculation by mtp in a pipeline",
        lambda asked: asked.has_stages and asked.method == "mtp",
        {"vllm": "0.30", "sglang": NEVER},
        _STAGES,
        "Leave out this or engine.speculative_config",
    ),
    Rule(
        "speculation by ngram in a pipeline",
        lambda asked: asked.has_stages and asked.method == "ngram",
        {"sglang": NEVER, "trtllm": NEVER},
        _STAGES,
        "Leave out this or engine.speculative_config",
    ),
    Rule(
        "{model} with an EAGLE-3 head in a pipeline",
        lambda asked: (
            asked.has_stages and asked.method == "eagle3" and asked.model.model_type not in _EAGLE3_IN_STAGES
        ),
        {"vllm": NEVER},
        _STAGES,
        "Leave out this or engine.speculative_config",
    ),
    Rule(
        "speculation by {method} on data-parallel ranks",
        lambda asked: asked.placement.data > 1 and asked.method in ("draft_model", "ngram"),
        {"sglang": NEVER},
        _DATA,
        "Leave this out, or use mtp or eagle3",
    ),
)
_WITHOUT_OVERLAP = (
    Rule(
        "a pipeline with asynchronous scheduling",
        lambda asked: asked.has_stages,
        {"vllm": "0.15", "sglang": NEVER},
        _ASYNC,
        "Leave this out",
    ),
    Rule(
        "speculation by {method} with asynchronous scheduling",
        lambda asked: asked.method == "draft_model",
        {"vllm": "0.16"},
        _ASYNC,
        "Leave this out",
    ),
    Rule(
        "speculation by ngram with asynchronous scheduling",
        lambda asked: asked.method == "ngram",
        {"vllm": "0.33"},
        _ASYNC,
        "Leave this out",
    ),
)
"""With these, a release turns asynchronous scheduling off, or refuses it if it is asked for."""


@functools.cache
def _lacking(name: str) -> tuple[tuple[Rule, ...], tuple[Rule, ...]]:
    """Return the rules under which a stack does not start, and those under which it does not overlap."""
    stack = load_stack(name)

    def lacks(rule: Rule) -> bool:
        since = rule.since.get(stack.engine)
        return since is not None and (since == NEVER or not stack.reaches(since))

    rules = (*_HARDWARE, *_ATTENTION, *_SPLITS, *_SPECULATION)
    return tuple(filter(lacks, rules)), tuple(filter(lacks, _WITHOUT_OVERLAP))


def _refusal(rule: Rule, stack: Stack, asked: Asked) -> InputError:
    what = rule.what.format(model=asked.model.name, gpu=asked.gpu.name, method=asked.method)
    since = rule.since[stack.engine]
    upgrade = f" It starts from {stack.engine}-{since}." if since else ""
    is_the_checkpoints = rule.key == _QUANTIZATION and not asked.engine.quantization
    key = ("model",) if is_the_checkpoints else rule.key
    return InputError(f"{stack.title} does not start {what}. {rule.remedy}.{upgrade}", key=key)


def require_supported(stack: Stack, asked: Asked) -> None:
    for rule in _lacking(stack.name)[0]:
        if rule.applies(asked):
            raise _refusal(rule, stack, asked)


def schedules_ahead(stack: Stack, asked: Asked) -> bool:
    """Say whether the engine plans each step while the last one runs."""
    given = asked.engine.async_scheduling
    for rule in _lacking(stack.name)[1]:
        if rule.applies(asked):
            if given:
                raise _refusal(rule, stack, asked)
            return False
    return stack.async_scheduling if given is None else given


def require_transferable(stack: Stack, prefill: Placement, decode: Placement) -> None:
    """Refuse two pools between which the engine cannot send KV."""
    key, problem = ("scheduler",), ""
    if max(prefill.tensor, decode.tensor) % min(prefill.tensor, decode.tensor):
        problem = f"between tensor sizes of {prefill.tensor} and {decode.tensor}. Let one divide the other"
    elif stack.engine == "vllm" and decode.stages > 1:
        problem = "to a pipeline. Give pipeline_parallel_size only under scheduler.prefill.engine"
    elif stack.engine == "vllm" and prefill.stages > 1 and not stack.reaches("0.35"):
        problem = "from a pipeline. Leave out pipeline_parallel_size, or use vllm-0.35"
    elif stack.engine == "sglang" and decode.stages not in (1, prefill.stages):
        problem = f"to a pipeline of {decode.stages} stages. Give it one, or as many as the prefill pool"
    if problem:
        raise InputError(f"{stack.title} does not send KV {problem}.", key=key)
