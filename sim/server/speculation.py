"""Speculative decoding: its settings, the drafter that they describe, and how many drafts are accepted."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.models.catalog import ModelSetting
from hwbed.core.models.layers import Attention, Layer, LayerGroup, Matrix
from hwbed.core.models.model import Model
from hwbed.core.settings import Because, Count, NonNegative, Settings, one_of
from hwbed.sim.cost.placement import Drafter
from hwbed.sim.engine.limits import MOST_DRAFTS, Speculation
from hwbed.sim.server.unsimulated import real_values

_DRAFT_VOCABULARY = 32_000  # of the published EAGLE-3 heads
_PUBLISHED: dict[str, tuple[tuple[float, ...], float, str]] = {
    # The rates by position, what each further one is multiplied by, and the source.
    "mtp": (
        (0.815,),
        0.6,
        "DeepSeek-R1's first position, as vLLM publishes it; later ones fall as EAGLE-3's do",
    ),
    "eagle": ((0.61, 0.28), 0.46, "Llama-3-8B on MT-Bench, as vLLM publishes it"),
    "eagle3": ((0.70, 0.48, 0.29), 0.6, "the mean of three models on MT-Bench, as vLLM publishes them"),
    "ngram": (
        (0.44, 0.40, 0.38, 0.37, 0.36),
        0.97,
        "edits of code, as vLLM publishes it; prose matches far less",
    ),
    "draft_model": ((0.7,), 0.7, "a round figure of ours, as it depends on the pair of models"),
}
_SPELLINGS = {
    "synthetic_acceptance_length": "acceptance_length",
    "synthetic_acceptance_rates": "acceptance_rates",
}
_WITHOUT_EFFECT = ("prompt_lookup_min", "prompt_lookup_max", "rejection_sample_method", "revision")
_REAL_METHODS = real_values("method", "medusa", "mlp_speculator", "suffix", "dflash", "dfly", "dspark")
_REAL_KEYS = (
    *("draft_tensor_parallel_size", "num_speculative_tokens_per_batch_size", "parallel_drafting"),
    *("quantization", "kv_cache_dtype", "max_model_len", "enforce_eager", "attention_backend", "moe_backend"),
    *("draft_sample_method", "disable_padded_drafter_batch", "disable_by_batch_size"),
)


class SpeculativeConfig(Settings):
    """vLLM's --speculative-config, with the acceptance that your text reaches."""

    method: Annotated[str, one_of("method", *_PUBLISHED), _REAL_METHODS]
    """mtp, eagle, eagle3, draft_model or ngram."""
    num_speculative_tokens: Count = Field(default=1, le=MOST_DRAFTS)
    """The tokens drafted for each request in a step."""
    model: ModelSetting | None = None
    """For draft_model, the small model. An EAGLE head is taken to be one layer of the target's size."""
    acceptance_length: float | None = Field(default=None, ge=1)
    """The mean tokens that a step gives a request, as `vllm bench serve` reports. By default published."""
    acceptance_rates: tuple[Annotated[NonNegative, Field(le=1)], ...] | None = None
    """In its place, the share of drafts that are accepted through each position."""

    @classmethod
    def spelled(cls, data: dict[str, Any]) -> dict[str, Any]:
        """As in vLLM, a missing method follows from the drafter's name."""
        for key in _REAL_KEYS:
            if key in data:
                raise InputError("this is a real key of vLLM, which hwbed does not simulate.", key=(key,))
        data = {_SPELLINGS.get(key, key): value for key, value in data.items() if key not in _WITHOUT_EFFECT}
        name = str(data.get("model", "")).lower()
        implied = next((each for each in ("eagle3", "eagle", "ngram") if each in name), "draft_model")
        method = str(data.get("method") or (implied if name else "")).lower()
        if method.endswith("_mtp") or method == "nextn":
            method = "mtp"
        if method == "ngram_gpu":
            method = "ngram"
        if method in _PUBLISHED and method != "draft_model":
            data.pop("model", None)
        return data | ({"method": method} if method else {})

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        drafts, rates = self.num_speculative_tokens, self.acceptance_rates
        if self.method == "draft_model" and self.model is None:
            raise InputError("draft_model needs the small model here.", key=("model",))
        if self.acceptance_length and self.acceptance_length > drafts + 1:
            problem = f"a step gives at most {drafts + 1} tokens, with {drafts} drafted."
            raise InputError(problem, key=("acceptance_length",))
        if rates is not None and (len(rates) != drafts or list(rates) != sorted(rates, reverse=True)):
            problem = f"expected {drafts} rates, one for each drafted token, that do not rise."
            raise InputError(problem, key=("acceptance_rates",))
        return self

    def unused(self) -> Iterator[tuple[Key, str]]:
        if self.acceptance_rates is not None:
            yield ("acceptance_length",), Because("`acceptance_rates` gives it", "remove `acceptance_rates`")

    def rates(self) -> tuple[float, ...]:
        """A length is met by mixing the two nearest whole ones, as in vLLM's synthetic sampler."""
        positions = range(self.num_speculative_tokens)
        if self.acceptance_rates is not None:
            return self.acceptance_rates
        if (length := self.acceptance_length) is not None:
            return tuple(min(max(length - 1 - position, 0.0), 1.0) for position in positions)
        known, ratio, _ = _PUBLISHED[self.method]
        return tuple(
            known[at] if at < len(known) else known[-1] * ratio ** (at + 1 - len(known)) for at in positions
        )

    def note(self) -> str:
        length = f"Speculation ({self.method}) gives {1 + sum(self.rates()):.2f} tokens a step"
        if self.acceptance_rates is not None or self.acceptance_length is not None:
            return f"{length}, as given."
        return (
            f"{length}. That default is {_PUBLISHED[self.method][2]}. It depends heavily on the text: set "
            "engine.speculative_config.acceptance_length."
        )

    def rules(self) -> Speculation:
        drafts = self.num_speculative_tokens
        lookahead = 0 if self.method == "ngram" else drafts
        return Speculation(drafts, lookahead, int(self.method == "draft_model"), self.rates())

    def drafter(self, target: Model) -> Drafter | None:
        drafts = self.num_speculative_tokens
        if self.method == "ngram":
            return None
        if self.model is not None:
            if self.model.vocab_size != target.vocab_size:
                raise InputError(
                    f"{self.model.name} has a vocabulary of {self.model.vocab_size:,} and {target.name} of "
                    f"{target.vocab_size:,}. vLLM needs them to be the same.",
                    key=("engine", "speculative_config", "model"),
                )
            return Drafter(self.model, drafts)
        bare = replace(target, table_parameters=0, tower_parameters=0, rope_bytes=0, tied_head=True, mtp=())
        if self.method == "mtp":
            if not target.mtp:
                problem = f"{target.name}'s config has no MTP layer. Try eagle3, draft_model or ngram."
                raise InputError(problem, key=("engine", "speculative_config", "method"))
            groups = (LayerGroup((0,), target.mtp[0].layer),)
            return Drafter(replace(bare, groups=groups), drafts, sum(group.count for group in target.mtp))
        if self.method == "eagle3":
            head = Matrix("lm_head", target.hidden_size, min(_DRAFT_VOCABULARY, target.vocab_size), "outputs")
            bare = replace(bare, head=head, tied_head=False)
        groups = (LayerGroup((0,), _eagle_layer(target, is_third=self.method == "eagle3")),)
        return Drafter(replace(bare, groups=groups), drafts)


def _eagle_layer(target: Model, *, is_third: bool) -> Layer:
    """Return one Llama layer as wide as the target, after a projection of the target's states."""
    hidden = target.hidden_size
    usual = Attention(max(hidden // 128, 1), 8, 256, 4 * hidden, 4 * hidden)
    own = next((each for _, each in target.attentions() if each.kind == "grouped"), usual)
    attention = replace(own, window=0, chunked=False, top_keys=0, shared=False)
    size = attention.kv_elements_per_head // 2
    width = 7 * hidden // 2 if target.expert_count else target.ffn_width
    inputs, query = 2 * hidden if is_third else hidden, attention.query_heads * size
    matrices = (
        Matrix("fc", (3 if is_third else 2) * hidden, hidden, "none"),
        Matrix("q_proj", inputs, query, "outputs", "qkv_proj"),
        Matrix("kv_proj", inputs, 2 * attention.kv_heads * size, "outputs", "qkv_proj", attention.kv_heads),
        Matrix("o_proj", query, hidden, "inputs"),
        Matrix("gate_up_proj", hidden, 2 * width, "outputs"),
        Matrix("down_proj", width, hidden, "inputs"),
    )
    return Layer(matrices, (attention,), mlp_width=width)
