"""The settings of every workload that runs a causal language model."""

from typing import Annotated, Any

from pydantic import Field

from hwbed.core.errors import InputError, about
from hwbed.core.settings import one_of
from hwbed.methods.shared.experiment.settings import Workload
from hwbed.methods.shared.language.model import LanguageModelSetting, word_tokenizer


class LanguageWorkload(Workload):
    model: LanguageModelSetting = Field(default="HuggingFaceTB/SmolLM2-135M-Instruct", validate_default=True)
    """A causal language model: its folder, or a Hugging Face id. For `hardware.only`, also a config."""
    dtype: Annotated[str, one_of("dtype", "float32", "bfloat16")] = "float32"
    """How the weights are held. bfloat16 is for a GPU."""

    def load(self, device: str, **options: Any) -> Any:
        return self.model.load(device, self.dtype, **options)

    def checked(self) -> tuple[Any, Any]:
        """Return the model and tokenizer for `cells` to inspect, and blame `model` for their faults."""
        if self.model.is_config_alone:
            remedy = "Give the model's folder. To price it, set hardware.only, and no hardware.check."
            raise InputError(f"{self.model.source} has no weights. {remedy}", key=("model",))
        with about("model"):
            return self.model.checked()

    def require_config(self) -> None:
        """Refuse what the hardware view cannot price. Unless it is checked here, it needs no weights."""
        if self.hardware.needs_weights:
            self.checked()
        with about("model"):
            self.model.config()

    def counting_tokenizer(self) -> tuple[Any, str]:
        """Return a tokenizer to measure the data with, and the model's name as the hardware view gives it."""
        with about("model"):
            own = self.model.own_tokenizer()
        name = f"{self.model.name} in {self.dtype}"
        if own is None:
            return word_tokenizer(), f"{name} (it has no tokenizer here, so a word counts as a token)"
        return own, name

    def require_room(self, tokens: int, key: str) -> None:
        """Refuse sequences longer than the model reads, and blame `key`."""
        if tokens > (most := self.model.most_tokens()):
            message = f"this needs {tokens:,} tokens at once, and {self.model.name} reads at most {most:,}."
            raise InputError(message, key=tuple(key.split(".")))
