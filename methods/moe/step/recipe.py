"""The settings of a training step."""

import re
from typing import Annotated, Any, ClassVar

from pydantic import Field

from hwbed.core.errors import InputError
from hwbed.core.io.documents import inline
from hwbed.core.settings import Count, NonNegative, Positive, Settings, Share, one_of
from hwbed.methods.moe.step.frameworks import FrameworkName

OPTIMISER_BYTES = {"fp32": 12, "bf16-moments": 8, "bf16": 4}
"""Adam's state for a parameter: a master weight in float32 and two moments, or BF16 moments alone."""
GRADIENT_BYTES = {"bf16": 2, "fp32": 4}
_KEYS = {"TP": "tensor", "PP": "pipeline", "VP": "chunks", "EP": "expert", "DP": "data", "FSDP": "data"}
_PART = re.compile(rf"({'|'.join(_KEYS)}|CP)[ =]*(\d{{1,9}})[\s,;]*")


class LayoutSetting(Settings):
    """How the model is laid over the GPUs, as keys or as `TP1 PP4 VP4 EP64`. What is left out is searched."""

    shorthand: ClassVar[str] = "text"

    tensor: Count | None = None
    """TP: the GPUs that divide each dense matrix, and a sequence's activations."""
    pipeline: Count | None = None
    """PP: the stages, each with a run of the layers."""
    chunks: Count | None = None
    """VP: the interleaved runs of layers on a stage. Text that has PP and no VP means 1."""
    expert: Count | None = None
    """EP: the GPUs of a stage that divide one copy of the experts."""
    data: Count | None = None
    """DP or FSDP: the GPUs over TP × PP."""
    sharded: bool | None = None
    """FSDP: weights and gradients are sharded too. Adam's state always is."""

    @classmethod
    def spelled(cls, data: dict[str, Any]) -> dict[str, Any]:
        if "text" not in data:
            return data
        given, text = {}, str(data["text"]).strip().upper()
        if not text or _PART.sub("", text):
            raise InputError(f"expected sizes such as TP1 PP4 VP4 EP64 DP64; got {inline(data['text'])}.")
        for name, size in _PART.findall(text):
            if name == "CP":
                if int(size) != 1:
                    raise InputError("context parallelism is not modelled, so CP must be 1.")
                continue
            if _KEYS[name] in given:
                raise InputError(f"{inline(data['text'])} gives the {_KEYS[name]} size twice.")
            given[_KEYS[name]] = int(size)
            if _KEYS[name] == "data":
                given["sharded"] = name == "FSDP"
        if "pipeline" in given:
            given.setdefault("chunks", 1)
        return given | {key: value for key, value in data.items() if key != "text"}


class Recipe(Settings):
    """How a step is run. The defaults for imbalance and jitter are assumed, not measured."""

    sequences: Count = 256
    """Sequences in an optimiser step, over all GPUs."""
    sequence_tokens: Count = 4096
    """Tokens in a sequence."""
    framework: FrameworkName = "megatron"
    """megatron, automodel, or an older NeMo container's release, such as megatron-26.04."""
    precision: Annotated[str, one_of("precision", "bf16", "fp8", "mxfp8")] = "bf16"
    """What the layers' products run in: bf16, fp8 or mxfp8."""
    layout: LayoutSetting = LayoutSetting()
    micro_batch: Count | None = None
    """Sequences in one forward and backward pass. By default the fastest of 1, 2, 4 and 8."""
    recompute: bool | None = None
    """Whether the backward pass repeats every layer's forward. By default, as little as memory needs."""
    optimiser_precision: Annotated[str, one_of("optimiser precision", *OPTIMISER_BYTES)] | None = None
    """fp32, bf16-moments or bf16. Megatron takes the first two as memory allows, and AutoModel the last."""
    gradient_precision: Annotated[str, one_of("gradient precision", *GRADIENT_BYTES)] = "bf16"
    """What gradients are summed and sent in: bf16 or fp32."""
    overlap: bool | None = None
    """Hide all-to-alls behind another micro-batch, where the schedule allows. By default, the framework's."""
    deduplicate: bool | None = None
    """Send a token once to each GPU or host, and not once for each expert. By default, the framework's."""
    mtp: bool | None = None
    """Train the config's layers that predict further tokens. By default Megatron does, and AutoModel not."""
    imbalance: NonNegative = Field(default=0.3, le=10)
    """The standard deviation of the experts' popularity, over its mean. Benchmarks force it to 0."""
    jitter: NonNegative = Field(default=0.02, le=1)
    """The standard deviation of a GPU's time for one block of work, over its mean."""
    straggler: Positive = Field(default=1, ge=1)
    """How many times slower than the others one GPU is."""
    memory_utilization: Share = 0.9
    """The share of a GPU's memory that tensors can fill."""
