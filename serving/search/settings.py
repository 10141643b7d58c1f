"""The settings that say which servers a study tries."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.models.catalog import ModelSetting
from hwbed.core.settings import Count, Distinct, Settings, one_of
from hwbed.sim.engine.fleet import MOST_REPLICAS
from hwbed.sim.server.quantization import QUANTIZATIONS
from hwbed.sim.server.settings import Engine
from hwbed.sim.server.speculation import SpeculativeConfig
from hwbed.sim.stacks.stack import DEFAULT_STACK, StackName, load_stack


def _none_is_off(value: Any) -> Any:
    return None if str(value).lower() == "none" else value


Size = Annotated[Count, Field(le=1024)]
Speculation = Annotated[SpeculativeConfig | None, BeforeValidator(_none_is_off)]


class Choices(Settings):
    """Every combination of these that the engine starts is tried, on every GPU."""

    stack: Distinct[StackName] | None = None
    """Engines that compete, such as [vllm, sglang, trtllm]. By default the scenario's own."""
    tensor_parallel_size: Distinct[Size] = (1, 2, 4, 8, 16)
    """GPUs that split every layer."""
    pipeline_parallel_size: Distinct[Size] = (1, 2, 4)
    """Stages. They are mixed with data-parallel ranks only if you give either key."""
    data_parallel_size: Distinct[Size] = (1, 2, 4, 8, 16, 32)
    """For MoE models, ranks that share the experts."""
    enable_expert_parallel: Distinct[bool] = (False, True)
    """For MoE models on several GPUs."""
    quantization: Distinct[Annotated[str, one_of("quantization", "none", *QUANTIZATIONS)]] = ("none",)
    """none, or as in engine.quantization. A quantized checkpoint is tried only as it is."""
    kv_cache_dtype: Distinct[Annotated[str, one_of("KV type", "auto", "fp8", "bfloat16")]] = ("auto",)
    """auto, fp8 or bfloat16. Like quantization, fp8 changes the model's answers."""
    speculative_config: Distinct[Speculation] | None = None
    """none, or as in engine.speculative_config. By default none, and MTP if the model has that layer."""
    max_gpus: Count = Field(default=64, le=MOST_REPLICAS)
    """In a whole deployment."""


class Searching(Settings):
    model: ModelSetting
    """A shipped name, a config.json or its folder, or a Hugging Face id."""
    stack: StackName = DEFAULT_STACK
    """vllm, sglang or trtllm, for the newest release; or with a version or a month, as vllm-0.11."""
    engine: Engine = Engine()
    """What every server has. A key that is given here is not searched."""
    search: Choices = Choices()

    @model_validator(mode="after")
    def _each_key_once(self) -> Self:
        for name in sorted(self.search.model_fields_set & self.engine.model_fields_set):
            raise InputError(f"search.{name} is given too. Keep one of the two.", key=("engine", name))
        if self.search.stack and "stack" in self.model_fields_set:
            raise InputError("search.stack is given too. Keep one of the two.", key=("stack",))
        if self.engine.kv_cache_tokens:
            problem = "it differs among the servers that are tried. Set gpu_memory_utilization instead."
            raise InputError(problem, key=("engine", "kv_cache_tokens"))
        return self

    @property
    def stacks(self) -> tuple[str, ...]:
        return self.search.stack or (self.stack,)

    @property
    def longest(self) -> int:
        """The most tokens, input and output, that a request may have."""
        extends = all(load_stack(stack).yarn_extends for stack in self.stacks)
        return self.engine.max_model_len or max(self.model.max_length, extends * self.model.yarn_length)

    def is_given(self, name: str) -> bool:
        """Say whether the user decided this choice, or listed its values."""
        fixed = self.model_fields_set if name == "stack" else self.engine.model_fields_set
        return name in fixed or name in self.search.model_fields_set

    def values(self, name: str) -> tuple[Any, ...]:
        """Return the values to try of a key that `engine` and `search` both have."""
        if name in self.engine.model_fields_set:
            return (getattr(self.engine, name),)
        return tuple(getattr(self.search, name) or ())

    def searching(self, **changes: Any) -> Self:
        return self.model_copy(update={"search": self.search.model_copy(update=changes)})

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if not self.model.expert_count:
            reason = f"{self.model.name} has no experts"
            yield ("engine", "enable_expert_parallel"), reason
            yield ("search", "enable_expert_parallel"), reason
            yield ("search", "data_parallel_size"), reason
