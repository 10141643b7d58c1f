"""The settings of the `mixfp4` study."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import AfterValidator, Field

from hwbed import emu
from hwbed.core.errors import Key
from hwbed.core.settings import Because, Count, Distinct, FileSetting, Settings, one_of
from hwbed.emu.settings import FormatName
from hwbed.methods.mixfp4.study.serving import Serving
from hwbed.methods.shared.language.model import LanguageModelSetting

_PARTS = ("qsnr", "crest", "perplexity", "serving")
_USERS = {
    "formats": ("qsnr", "perplexity", "serving"),
    "hadamard": ("qsnr", "perplexity"),
    "values": ("qsnr", "crest"),
    "model": ("perplexity", "serving"),
    "schemes": ("perplexity", "serving"),
    "serving": ("serving",),
    **dict.fromkeys(("text", "windows", "window_tokens", "keep"), ("perplexity",)),
}

BlockSize = Annotated[
    Count, AfterValidator(lambda size: emu.get_format("mixfp4", block_size=size).block_size)
]


class MixFp4(Settings):
    """Set 4-bit formats' cost in QSNR and perplexity beside their simulated gain in serving."""

    parts: Distinct[Annotated[str, one_of("part", *_PARTS)]] = _PARTS
    """What to run. Only perplexity needs torch and a model's weights."""
    formats: Distinct[FormatName] = ("mixfp4", "nvfp4", "nvint4", "mxfp4", "4over6", "if4")
    """Names from `hwbed list`."""
    block_size: BlockSize | None = None
    """For ablations: 8 to 256, for every format. By default each has its own."""
    hadamard: bool = False
    """Also try each format after a random Hadamard transform: in QSNR, and in the last scheme."""
    values: Count = Field(default=4_194_304, ge=65_536, le=100_000_000)
    """Values drawn from each distribution."""
    model: LanguageModelSetting = Field(default="HuggingFaceTB/SmolLM2-135M-Instruct", validate_default=True)
    """A causal language model: its folder, or a Hugging Face id."""
    schemes: Distinct[Annotated[str, one_of("scheme", "w4a16", "w4a4")]] = ("w4a16", "w4a4")
    """w4a16 rounds the linear layers' weights, and w4a4 their inputs too."""
    keep: tuple[str, ...] = ()
    """Layers to leave alone, such as down_proj or layers.0."""
    text: FileSetting | None = None
    """A text file. By default, the language reference that comes with Python."""
    windows: Count = Field(default=16, ge=2)
    """Windows of the text, drawn at random and the same for every format. A short text gives all it has."""
    window_tokens: Count = Field(default=256, ge=8)
    """Tokens in a window."""
    serving: Serving = Serving()

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        for name, users in _USERS.items():
            if not set(users) & set(self.parts):
                yield (name,), Because(f"`parts` has no {' or '.join(users)}", "add such a part to `parts`")

    @property
    def served_bits(self) -> float:
        return max(self.format(name).bits_per_value for name in self.formats)

    def format(self, name: str) -> emu.Format:
        return emu.get_format(name, block_size=self.block_size)
