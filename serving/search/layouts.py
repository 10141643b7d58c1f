"""A layout is a server's engine, its split over GPUs, its precision and its drafter."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu
from hwbed.serving.search.settings import Searching
from hwbed.sim.deployment import DeploymentSettings
from hwbed.sim.server.quantization import QUANTIZATIONS
from hwbed.sim.server.settings import Engine
from hwbed.sim.server.speculation import SpeculativeConfig
from hwbed.sim.server.splits import cut_expert_block
from hwbed.sim.stacks.stack import load_stack

_SPLITS = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_MTP_DRAFTS = (1, 3)
_MOST_LAYOUTS = 5000


def replica_gpus(engine: Engine) -> int:
    return engine.tensor_parallel_size * engine.pipeline_parallel_size * engine.data_parallel_size


def _splits(settings: Searching) -> Iterator[dict[str, Any]]:
    has_experts = bool(settings.model.expert_count)
    mixes = settings.is_given("pipeline_parallel_size") or settings.is_given("data_parallel_size")
    ranks = settings.values("data_parallel_size") if has_experts else (settings.engine.data_parallel_size,)
    sizes = itertools.product(*map(settings.values, _SPLITS[:2]), ranks)
    for tensor, stages, data in sorted(sizes, key=lambda each: (math.prod(each), *each[1:])):
        if tensor * stages * data > settings.search.max_gpus or (min(stages, data) > 1 and not mixes):
            continue
        whole_experts = settings.values("enable_expert_parallel") if has_experts else (False,)
        if True in whole_experts and cut_expert_block(settings.model, tensor * data):
            whole_experts = (True,)  # Newer releases start this on a fallback kernel, which no run has timed.
        for whole in whole_experts if tensor * data > 1 else (False,):
            split = dict(zip(_SPLITS, (tensor, stages, data), strict=True))
            yield split | {"enable_expert_parallel": whole}


def _quantizations(settings: Searching) -> list[str | None]:
    """Return one name for each format. The engines refuse to quantize a checkpoint a second time."""
    if settings.model.quantization or "quantization" in settings.engine.model_fields_set:
        return [settings.engine.quantization]
    formats: dict[object, str | None] = {}
    for name in settings.search.quantization:
        kind = QUANTIZATIONS.get(name) or name
        formats.setdefault(kind, None if name == "none" else name)
    return sorted(formats.values(), key=bool)


def _speculations(settings: Searching) -> tuple[SpeculativeConfig | None, ...]:
    drafts = _MTP_DRAFTS if settings.model.mtp else ()
    own = (SpeculativeConfig(method="mtp", num_speculative_tokens=count) for count in drafts)
    return settings.values("speculative_config") or (None, *own)


def layouts(settings: Searching, gpu: Gpu) -> Iterator[DeploymentSettings]:
    """Yield them from the simplest on. The engine may refuse some."""
    axes: dict[str, Sequence[Any]] = {
        "quantization": _quantizations(settings),
        "kv_cache_dtype": settings.values("kv_cache_dtype"),
        "speculative_config": _speculations(settings),
    }
    if (count := math.prod(len(settings.values(name)) for name in _SPLITS)) > _MOST_LAYOUTS:
        raise InputError(f"{count:,} splits over GPUs; the limit is {_MOST_LAYOUTS:,}.", key=("search",))
    splits = list(_splits(settings))
    if (count := math.prod(map(len, (settings.stacks, splits, *axes.values())))) > _MOST_LAYOUTS:
        raise InputError(f"{count:,} layouts a GPU; the limit is {_MOST_LAYOUTS:,}.", key=("search",))
    for stack, values, split in itertools.product(settings.stacks, itertools.product(*axes.values()), splits):
        chosen = dict(zip(axes, values, strict=True)) | split
        chosen = {name: value for name, value in chosen.items() if value != getattr(settings.engine, name)}
        if settings.engine.enable_chunked_prefill is None and not load_stack(stack).enable_chunked_prefill:
            chosen["enable_chunked_prefill"] = True  # Otherwise it refuses every prompt over its budget.
        engine = settings.engine.model_copy(update=chosen)
        yield DeploymentSettings.model_construct(gpu=gpu, model=settings.model, stack=stack, engine=engine)


def refusal(settings: Searching, tried: list[tuple[DeploymentSettings, InputError]]) -> str:
    """Say why nothing starts on a GPU, by the plainest of the largest layouts that split evenly."""
    if not tried:
        return f"it needs over {settings.search.max_gpus} GPUs (search.max_gpus)."
    sized = [each for each in tried if each[1].key[-1:] not in [(name,) for name in _SPLITS]]
    if not sized:
        return tried[0][1].message
    return max(sized, key=lambda each: replica_gpus(each[0].engine))[1].message
