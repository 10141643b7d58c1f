"""The settings of the `trm` study."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key, suggest
from hwbed.core.memory import Need
from hwbed.core.settings import (
    Because,
    Count,
    Distinct,
    NonNegative,
    OpenShare,
    Positive,
    Settings,
    Sources,
    Whole,
    one_of,
)
from hwbed.emu.formats.block_formats import FORMATS
from hwbed.methods.shared.language.records import RecordsSetting
from hwbed.methods.shared.language.settings import LanguageWorkload
from hwbed.methods.trm.region import PAPER, REGIONS, TrustRegion

RolloutFormat = Annotated[str, one_of("format", "none", "int8", "fp8", *FORMATS)]
OUR_MAX_KL = 0.5
"""Ten times the paper's limit."""
_ARMS: dict[str, dict[str, Any]] = {
    "uncorrected": {"loss": "uncorrected"},
    "unmasked": {"loss": "unmasked"},
    "ppo": {"loss": "ppo"},
    **{f"trm-{name}": {"loss": "trm", **vars(region)} for name, region in REGIONS.items()},
    "loose-max": {"loss": "trm", "max_kl": PAPER["combined"].max_kl},
    "loose-mean": {"loss": "trm", "mean_kl": PAPER["combined"].mean_kl},
    "trm-ours": {"loss": "trm", "max_kl": OUR_MAX_KL},
}
_DEFAULT_ARMS: Any = ("trm-max", "ppo", "unmasked", "uncorrected")
_PARTS = ("bounds", "mismatch", "training")


class Arm(Settings):
    """A way to learn from the rollouts."""

    shorthand = "name"

    name: str
    """uncorrected, unmasked, ppo; the paper's trm-max, trm-mean and trm-combined; loose-max and loose-mean,
    the halves of the last; trm-wide, the library's default; trm-ours, with max_kl 0.5; or any name, with a
    `loss`."""
    loss: Annotated[str, one_of("loss", "uncorrected", "unmasked", "ppo", "trm")]
    """uncorrected takes the rollouts for the trainer's own. unmasked weights tokens by ρ, as TRM does."""
    max_kl: Positive | None = None
    """TRM's limit on a response's largest token KL."""
    mean_kl: Positive | None = None
    """TRM's limit on its mean."""
    sampled: bool = False
    """TRM judges by the sampled tokens alone, and not by the exact KL."""
    clip: OpenShare = 0.2
    """PPO clips ρ this far from 1."""
    rate_factor: Positive = 1
    """This arm's learning rate, as a multiple of `training.learning_rate`."""

    @classmethod
    def completed(cls, data: dict[str, Any], sources: Sources) -> dict[str, Any]:
        name = str(data.get("name"))
        if "name" in data and "loss" not in data and name not in _ARMS:
            raise InputError(
                f"unknown arm '{name}'. {suggest(name, _ARMS)} An arm of your own needs a `loss`."
            )
        return _ARMS.get(name, {}) | data

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if self.loss == "trm" and self.max_kl is None and self.mean_kl is None:
            raise InputError("TRM needs max_kl, mean_kl or both.")
        return self

    @model_validator(mode="after")
    def _is_what_its_name_says(self) -> Self:
        preset = _ARMS.get(self.name, {})
        if preset.get("loss") == self.loss == "trm":
            preset = {"max_kl": None, "mean_kl": None, "sampled": False} | preset
        for key, value in preset.items():
            if getattr(self, key) != value:
                message = f"{self.name} fixes this. Give your arm another name, and a `loss`."
                raise InputError(message, key=(key,))
        return self

    @property
    def region(self) -> TrustRegion:
        return TrustRegion(max_kl=self.max_kl, mean_kl=self.mean_kl)

    def unused(self) -> Iterator[tuple[Key, str]]:
        for name, loss in (("max_kl", "trm"), ("mean_kl", "trm"), ("sampled", "trm"), ("clip", "ppo")):
            if self.loss != loss:
                yield (name,), Because(f"only the {loss} loss has it", f"set `loss` to {loss}")


class Rollout(Settings):
    """How the model that samples differs from the one that is trained."""

    shorthand = "format"

    format: RolloutFormat = "none"
    """Its weights are rounded to this: none, int8, fp8, or a 4-bit format such as mixfp4."""
    sync_every: Count = 1
    """It takes the trainer's weights once in this many updates."""

    @property
    def name(self) -> str:
        if self.sync_every == 1:
            return "fresh" if self.format == "none" else self.format
        stale = f"stale {self.sync_every}"
        return stale if self.format == "none" else f"{self.format} + {stale}"


class Enumeration(Settings):
    """Checks the bounds on pairs of policies whose every response is listed."""

    pairs: Count = 1000
    """How many pairs."""
    longest: Annotated[Count, Field(ge=2, le=10)] = 6
    """Responses have from 2 to this many tokens."""


class Measurement(Settings):
    """Measures the KL between `model` and its rounded copies, on their responses."""

    prompts: RecordsSetting | None = None
    """Questions or texts, taken from the top. By default, requests to explain Python's language reference."""
    formats: Distinct[RolloutFormat] = ("int8", "mixfp4")
    """A rollout model for each. With none, it differs by `dtype` alone."""
    responses: Count = 8
    """For each format. Prompts are reused if there are fewer."""
    new_tokens: Count = 64
    """The longest response."""
    ignore_eos: bool = False
    """Sample on past a response's end, so that all have the full length."""
    batch: Count = 16
    """Responses sampled at once."""
    our_max_kl: Positive = OUR_MAX_KL
    """A limit to report beside the paper's."""


class WarmUp(Settings):
    """Supervised training on the answers, which stops early to leave something for the rewards to teach."""

    success: OpenShare = 0.3
    """It stops once this share of sampled responses is right."""
    noise: Annotated[NonNegative, Field(lt=1)] = 0.2
    """The share of an answer's tokens that are swapped for others at random. Rewards are never wrong."""
    most_steps: Whole = 600
    """It stops here in any case."""
    batch: Count = 64
    """Answers in a step."""
    learning_rate: Positive = 3e-3
    """Adam's."""


class Training(Settings):
    """Trains a policy by its rewards: 1 if a response's last number is the answer's, else 0."""

    policy: Annotated[str, one_of("policy", "small", "model")] = "small"
    """small is a new two-layer transformer over characters. model is the scenario's `model`."""
    width: Annotated[Count, Field(multiple_of=32)] = 32
    """The small policy's."""
    task: Annotated[str, one_of("task", "sorting", "sums")] = "sorting"
    """Generated problems: sort digits, or add two-digit numbers and show each running total."""
    size: Annotated[Count, Field(ge=3, le=1000)] = 5
    """The digits or numbers in a generated problem."""
    problems: RecordsSetting | None = None
    """Your own questions and answers, in place of a task. A fifth is held out."""
    new_tokens: Count | None = None
    """The longest response. By default, the length of the longest answer."""
    warm_up: WarmUp = WarmUp()
    """All arms start from its result."""
    rollouts: Distinct[Rollout] = (Rollout(format="mixfp4"), Rollout(sync_every=8))
    """Every arm is trained under each, and the stalest decide the headline. An on-policy run is added."""
    arms: Distinct[Arm] = Field(default=_DEFAULT_ARMS, validate_default=True)
    """The losses to compare. The headline sets the first TRM arm against the first PPO arm."""
    detail_repeats: Count | None = None
    """After this many repeats, only what the headline and its control need is trained. By default, all is."""
    matters: OpenShare = 0.05
    """The smallest rise in the share of right answers that would matter to you."""
    steps: Count = 16
    """Updates, each on a new batch."""
    prompts: Count = 16
    """Problems in a batch."""
    group: Annotated[Count, Field(ge=2)] = 8
    """Responses to each. A response's advantage is its reward less their mean."""
    learning_rate: Positive = 1e-3
    """Adam's, reached over the first five updates. Gradients are clipped to a norm of 1."""
    evaluations: Count = 2
    """How often in a run the trainer is tried on held-out problems. Those of the second half count."""
    evaluation_responses: Count = 512
    """Responses sampled for each evaluation."""
    sampling_batch: Count = 1024
    """Responses sampled at once."""
    micro_batch: Count = 128
    """Responses in one backward pass."""

    @property
    def stalest(self) -> Rollout:
        return max(self.rollouts, key=lambda each: (each.sync_every, each.format != "none"))

    def first_arm(self, loss: str) -> Arm | None:
        return next((arm for arm in self.arms if arm.loss == loss), None)

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if self.policy != "small":
            yield ("width",), Because("only the small policy has it", "set `policy` to small")
        for name in ("task", "size") if self.problems else ():
            yield (name,), Because("`problems` replaces the task", "remove `problems`")


class Trm(LanguageWorkload):
    """Trust Region Masking: its bounds, the mismatch of quantized rollouts, and training under them."""

    dtype: Annotated[str, one_of("dtype", "float32", "bfloat16")] = "float32"
    """How a rollout model holds its weights and computes. The trainer is always in float32."""
    parts: Distinct[Annotated[str, one_of("part", *_PARTS)]] = _PARTS
    """What to run. Each has its settings under its name."""
    bounds: Enumeration = Enumeration()
    """Runs in the first repeat."""
    mismatch: Measurement = Measurement()
    """Runs in the first repeat."""
    training: Training = Field(default_factory=Training)
    """Runs in every repeat, from a warm-up of its own."""

    def memory(self) -> Iterator[Need]:
        yield from super().memory()
        if "mismatch" in self.parts:  # A token has an id, a flag and three float32 values.
            yield Need(("mismatch", "responses"), 21 * self.mismatch.responses * self.mismatch.new_tokens)
        if "training" in self.parts and self.training.policy == "small":
            # Its two layers have 12·width² float32 weights each, and are built on the CPU.
            yield Need(("training", "width"), 96 * self.training.width**2)
