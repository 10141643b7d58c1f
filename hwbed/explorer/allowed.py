"""The keys that the page may set, and what each may hold. A key that is not listed here is refused.

So a setting that a study gains later cannot read a path or run code, until it is given a rule here.
"""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from hwbed.core.errors import InputError, Key
from hwbed.core.io.documents import inline

_MOST_ITEMS = 100


class Kind(enum.Enum):
    NUMBER = enum.auto()
    TEXT = enum.auto()
    """A flag, a choice or a label, which no study takes for a path."""
    GPU = enum.auto()
    MODEL = enum.auto()
    FILE = enum.auto()
    SCHEDULER = enum.auto()


@dataclass(frozen=True)
class Block:
    rules: Mapping[str, "Rule"]
    shorthand: str = ""
    """The key that a bare value stands for."""


@dataclass(frozen=True)
class ListOf:
    rule: "Rule"


@dataclass(frozen=True)
class AnyKeys:
    rule: "Rule"


Rule = Kind | Block | ListOf | AnyKeys


def _all(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_NUMBER, _TEXT = Kind.NUMBER, Kind.TEXT
_GPU = Block(
    {
        "base": Kind.GPU,
        "name": _TEXT,
        **_all(_NUMBER, "memory_gb memory_bandwidth_gb_s"),
        "tflops": Block(_all(_NUMBER, "bf16 fp8 fp4")),
        "link": Block(_all(_NUMBER, "bandwidth_gb_s gpus_per_node between_nodes_gb_s")),
    },
    "base",
)
_SPECULATION = Block(
    {
        "method": _TEXT,
        "model": Kind.MODEL,
        **_all(_NUMBER, "num_speculative_tokens acceptance_length"),
        "acceptance_rates": ListOf(_NUMBER),
    }
)
_ENGINE = Block(
    {
        **_all(_NUMBER, "max_num_seqs max_num_batched_tokens max_model_len gpu_memory_utilization"),
        **_all(_NUMBER, "tensor_parallel_size pipeline_parallel_size data_parallel_size api_server_count"),
        **_all(
            _NUMBER, "kv_cache_tokens kv_cache_memory_bytes kv_offloading_size block_size stream_interval"
        ),
        **_all(_TEXT, "quantization dtype kv_cache_dtype enable_expert_parallel enforce_eager"),
        **_all(_TEXT, "allow_long_max_model_len scheduler_reserve_full_isl enable_prefix_caching"),
        **_all(_TEXT, "enable_chunked_prefill async_scheduling language_model_only"),
        "speculative_config": _SPECULATION,
    }
)
_SCHEDULER = Block(
    {
        "name": Kind.SCHEDULER,
        **_all(_NUMBER, "theta theta_min delta prefill_share transfer_gb_s"),
        "prefill": Block({"gpu": _GPU, "engine": _ENGINE}),
    },
    "name",
)
_LENGTHS = Block(
    {
        **_all(_NUMBER, "fixed geometric"),
        "uniform": ListOf(_NUMBER),
        "gamma": Block(_all(_NUMBER, "mean shape")),
        "lognormal": Block(_all(_NUMBER, "mean sigma")),
    },
    "fixed",
)
_TRACE = Block(
    {
        "file": Kind.FILE,
        "tokenizer": Kind.MODEL,
        **_all(_TEXT, "input_column output_column time_column conversation_column"),
        **_all(_TEXT, "time_unit date_order decimal_mark time_zone keep_bursts"),
    },
    "file",
)
_PHASE = _all(_NUMBER, "requests concurrency rate burstiness") | _all(_LENGTHS, "input_tokens output_tokens")
_WORKLOAD = Block(
    {
        **_PHASE,
        **_all(_NUMBER, "speedup tokens_per_hash_id"),
        "trace": _TRACE,
        "phases": ListOf(Block(_PHASE)),
        "shared_prefix": Block(_all(_NUMBER, "tokens count"), "tokens"),
        "conversation": Block(
            {"turns": _LENGTHS, "think_s": Block(_all(_NUMBER, "fixed exponential"), "fixed")}
        ),
    }
)
SETUP = Block(
    {
        **_all(_NUMBER, "seed repeats replicas"),
        **_all(_TEXT, "stack router"),
        "gpu": _GPU,
        "model": Kind.MODEL,
        "engine": _ENGINE,
        "scheduler": _SCHEDULER,
        "workload": _WORKLOAD,
        "targets": AnyKeys(_NUMBER),
    }
)
"""What the page edits: a scenario of the `serving` study."""

_SEARCH = Block(
    {
        **_all(ListOf(_NUMBER), "tensor_parallel_size pipeline_parallel_size data_parallel_size"),
        **_all(ListOf(_NUMBER), "max_num_batched_tokens max_num_seqs"),
        **_all(ListOf(_TEXT), "stack quantization kv_cache_dtype"),
        **_all(ListOf(_TEXT), "enable_expert_parallel enable_prefix_caching"),
        **_all(_NUMBER, "max_gpus reach finalists"),
        "exhaustive": _TEXT,
        "scheduler": ListOf(_SCHEDULER),
    }
)
PLAN = Block(
    {
        "gpus": ListOf(Block({"gpu": _GPU, "example": _TEXT, **_all(_NUMBER, "price_per_hour rented_in")})),
        "search": _SEARCH,
        "hourly_load": ListOf(_NUMBER),
        **_all(_NUMBER, "confidence startup_minutes"),
        **_all(_TEXT, "currency router"),
    }
)
STUDIES = {
    "serving": Block({**SETUP.rules, "sweep": AnyKeys(ListOf(_NUMBER))}),
    "compare": Block(
        {
            **SETUP.rules,
            "options": AnyKeys(SETUP),
            "axis": Block({"key": _TEXT, "values": ListOf(_NUMBER)}),
            "metric": _TEXT,
        }
    ),
    "plan": Block({**SETUP.rules, **PLAN.rules}),
    "crossover": Block(
        {**SETUP.rules, "gpus": ListOf(_GPU), "models": ListOf(Kind.MODEL), "concurrency": ListOf(_NUMBER)}
    ),
}


def is_number_key(dotted: str) -> bool:
    """Say whether a set-up has a number there. A sweep may vary no other key."""
    rule: Rule | None = SETUP
    for step in dotted.split("."):
        rule = rule.rules.get(step) if isinstance(rule, Block) else None
    return rule is Kind.NUMBER


@dataclass(frozen=True)
class Rewriter:
    """Walks a scenario beside its rules. In the result every shorthand is written out, unless `shortens`."""

    listed: Callable[[Kind, Any, Key], Any]
    unlisted: Callable[[Any, Key], Any]
    shortens: bool = False

    def rewrite(self, rule: Rule, value: Any, key: Key = ()) -> Any:
        if value is None:
            return None
        if isinstance(rule, Kind):
            return self.listed(rule, value, key)
        if isinstance(rule, ListOf):
            if not isinstance(value, list) or len(value) > _MOST_ITEMS:
                raise InputError(f"expected a list of up to {_MOST_ITEMS} items.", key=key)
            return [self.rewrite(rule.rule, item, (*key, index)) for index, item in enumerate(value)]
        if isinstance(rule, Block) and rule.shorthand and not isinstance(value, dict):
            value = {rule.shorthand: value}
        if not isinstance(value, dict):
            raise InputError(f"expected a mapping; got {inline(value)[:100]}.", key=key)
        if isinstance(rule, AnyKeys):
            return {name: self.rewrite(rule.rule, item, (*key, name)) for name, item in value.items()}
        return self._block(rule, value, key)

    def _block(self, block: Block, value: dict[str, Any], key: Key) -> Any:
        made = {}
        for name, item in value.items():
            if name in block.rules:
                made[name] = self.rewrite(block.rules[name], item, (*key, name))
            else:
                made[name] = self.unlisted(item, (*key, name))
        # In an option a bare value replaces the whole block, where a key changes only itself.
        if self.shortens and list(made) == [block.shorthand] and key[0] != "options":
            return made[block.shorthand]
        return made


def written_out(rule: Rule, value: Any) -> Any:
    """Return the value with every shorthand under its key, as the page holds it. Nothing is checked."""
    return Rewriter(lambda kind, item, key: item, lambda item, key: item).rewrite(rule, value)
