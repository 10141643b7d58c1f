"""The settings of the `etf-lora` study, and its arms."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from hwbed.core.errors import Key
from hwbed.core.memory import Need
from hwbed.core.settings import Because, Count, Distinct, Positive, Whole, one_of
from hwbed.methods.shared.language.model import LanguageModelSetting
from hwbed.methods.shared.language.records import RecordsSetting
from hwbed.methods.shared.language.settings import LanguageWorkload


@dataclass(frozen=True)
class Arm:
    words: str
    start: bool | str = True
    """peft's `init_lora_weights`."""
    kind: Literal["frame", "gaussian"] | None = None
    """What `initialize` then puts in its place, if anything."""
    norm: Literal["keep", "unit"] = "keep"
    share: float = 1
    """Of the steps."""


ARMS = {
    "default": Arm("peft's default"),
    "gaussian": Arm("a Gaussian at the default's norm", kind="gaussian"),
    "frame": Arm("a frame at the default's norm", kind="frame"),
    "gaussian-unit": Arm("a Gaussian at the unit frame's norm", kind="gaussian", norm="unit"),
    "frame-unit": Arm("a frame with unit columns", kind="frame", norm="unit"),
    "pissa": Arm("PiSSA", start="pissa_niter_16"),
    "lora-ga": Arm("LoRA-GA", start="lora_ga"),
    "less-training": Arm("the same with a tenth fewer steps", share=0.9),
}
UNTRAINED = "untrained"


class EtfLora(LanguageWorkload):
    """Fine-tune LoRA adapters from frames, from Gaussians of the same norm, and from peft's starts."""

    model: LanguageModelSetting = Field(default="distilbert/distilgpt2", validate_default=True)
    """A causal language model: its folder, or a Hugging Face id. For `hardware.only`, also a config."""
    data: RecordsSetting | None = None
    """Questions with answers, or texts, to train on. By default, generated arithmetic word problems."""
    held_out_data: RecordsSetting | None = None
    """Records to score on, from the first on. By default, some are set aside from `data`."""
    held_out: Count = 16
    """Records to score on. With several learning rates, as many more of `data` choose among them."""
    prompt_tokens: Count = 256
    """A longer question keeps only its end."""
    answer_tokens: Count = 256
    """A longer answer or text keeps only its start. The loss is on these tokens."""
    arms: Distinct[Annotated[str, one_of("arm", *ARMS)]] = ("default", "frame", "less-training")
    """default, gaussian and frame share a norm, as do gaussian-unit and frame-unit. Also pissa and lora-ga.
    less-training is the control, without which the run cannot tell."""
    rank: Count = 8
    """LoRA's rank."""
    alpha: Positive = 16
    """An adapter's output is scaled by alpha/rank."""
    targets: Distinct[str] | None = None
    """Linear layers to adapt, such as [q_proj, v_proj], or [all]. By default, peft's choice for the model."""
    top_layers: Count | None = None
    """Adapt only this many of the model's last layers. Those below then run once for all the arms."""
    vocabulary: Annotated[str, one_of("vocabulary", "all", "answers")] = "all"
    """With answers, the model chooses only among the tokens of the data's answers, which is faster on a small
    model. `accuracy` always uses all."""
    train_a: bool = True
    """Train A as well as B. Off, A stays as it starts in every arm, as in AsymLoRA."""
    coherence_steps: Whole = 60
    """Steps that lower a frame's coherence. 0 leaves a random tight frame."""
    optimizer: Annotated[str, one_of("optimizer", "adamw", "sgd")] = "adamw"
    """adamw or sgd, with no weight decay."""
    learning_rates: Distinct[Positive] = (3e-4,)
    """Every arm trains at each, and is judged at its own best. Arms of different norms need several."""
    schedule: Annotated[str, one_of("schedule", "constant", "cosine")] = "constant"
    """constant, or cosine after a warm-up of 3% of the steps."""
    steps: Count = Field(default=12, ge=2)
    """Optimizer steps in each run."""
    batch: Count = 2
    """Records in a step."""
    micro_batch: Count = 8
    """The most records in one forward pass. It bounds memory, and changes no result beyond rounding."""
    accuracy: bool = False
    """Also generate each held-out answer greedily, and compare its final number, as for GSM8K."""
    accuracy_batch: Count = 32
    """Answers generated at once."""
    capture_layers: Count = 6
    """Adapted layers, evenly spaced, whose full gradients measure capture."""
    capture_draws: Annotated[Count, Field(ge=2, le=10_000)] | None = None
    """Also set this many random frames and Gaussians against each of those gradients."""
    matters: Positive = 0.03
    """The smallest fall in held-out loss that would matter to you, in nats: 0.03 is 3% of perplexity."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if not self.accuracy:
            yield ("accuracy_batch",), Because("`accuracy` is off", "turn `accuracy` on")

    def memory(self) -> Iterator[Need]:
        yield from super().memory()
        yield Need(("rank",), 16 * self.rank**2)  # Making a frame tight takes two such float64 matrices.
