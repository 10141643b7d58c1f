"""The settings of the `mixfp4` study."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from hwbed import emu
from hwbed.core.errors import Key
from hwbed.core.settings import (
    Because,
    Count,
    Distinct,
    FileSetting,
    Positive,
    Settings,
    one_of,
    require_distinct,
)
from hwbed.emu.models.recipe import METHODS
from hwbed.emu.settings import FormatName
from hwbed.methods.mixfp4.study.arms import BASELINE_SCHEMES, CHECKPOINT, TWO_PRODUCTS, Arm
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
    **dict.fromkeys(("text", "windows", "window_tokens", "keep", "separate_scales"), ("perplexity",)),
    **dict.fromkeys(("method", "baselines", "recipes", "checkpoints", "calibration"), ("perplexity",)),
}

BlockSize = Annotated[
    Count, AfterValidator(lambda size: emu.get_format("mixfp4", block_size=size).block_size)
]
Method = Annotated[str, one_of("method", *METHODS)]


def _recipe_format(name: object) -> str:
    return str(name).lower() if str(name).lower() in BASELINE_SCHEMES else emu.get_format(str(name)).name


class Recipe(Settings):
    """One more way to quantize the model."""

    shorthand = "format"

    format: Annotated[str, BeforeValidator(_recipe_format)]
    """A name from `hwbed list`, fp8 or int4."""
    method: Method = "rtn"
    bits: Positive | None = None
    """A budget: the mean bits of a weight. The most sensitive layers get FP8 or 16 bits within it."""
    scheme: Annotated[str, one_of("scheme", "w4a16", "w4a4", TWO_PRODUCTS)] | None = None
    """By default, each of `schemes`. w4a4-mix rounds the inputs to NVFP4, whatever the weights' format."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        if self.format in BASELINE_SCHEMES:
            yield ("scheme",), f"{self.format} is always {BASELINE_SCHEMES[self.format]}"
            yield ("bits",), Because(f"{self.format} has no budget", "choose a block format")
        if self.format == "fp8":
            yield ("method",), "fp8 is always rounded to nearest"


class Calibration(Settings):
    """The text that sets W4A4's input scales, and that GPTQ and a budget learn from."""

    shorthand = "text"

    text: FileSetting | None = None
    """A text, a table or chats. By default, windows of `text` that are not scored."""
    windows: Count = 32
    """Each has `window_tokens`."""


class MixFp4(Settings):
    """Score 4-bit formats, recipes and checkpoints against their base model, beside their simulated cost."""

    parts: Distinct[Annotated[str, one_of("part", *_PARTS)]] = _PARTS
    """What to run. perplexity also takes KL and top-token agreement, and alone needs torch and weights."""
    formats: Annotated[tuple[FormatName, ...], AfterValidator(require_distinct)] = (
        "mixfp4",
        "nvfp4",
        "nvint4",
        "mxfp4",
        "4over6",
        "if4",
    )
    """Names from `hwbed list`."""
    method: Method = "rtn"
    """How `formats` and the int4 baseline are rounded: rtn, to nearest, or gptq."""
    baselines: Annotated[
        tuple[Annotated[str, one_of("baseline", *BASELINE_SCHEMES)], ...], AfterValidator(require_distinct)
    ] = tuple(BASELINE_SCHEMES)
    """fp8 is W8A8, with a scale for each output and token. int4 is W4A16, in groups of up to 128."""
    recipes: tuple[Recipe, ...] = ()
    checkpoints: tuple[LanguageModelSetting, ...] = ()
    """Quantized checkpoints of `model`, from hwbed or another tool: folders or Hugging Face ids."""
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
    separate_scales: bool = False
    """Give each layer its own tensor scale. By default they are shared as `hwbed quantize` shares them."""
    text: FileSetting | None = None
    """A text file. By default, the language reference that comes with Python."""
    windows: Count = Field(default=16, ge=2)
    """Windows of the text, drawn at random and the same for every format. A short text gives all it has."""
    window_tokens: Count = Field(default=256, ge=8)
    """Tokens in a window."""
    calibration: Calibration = Calibration()
    serving: Serving = Serving()

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        for name, users in _USERS.items():
            if not set(users) & set(self.parts):
                yield (name,), Because(f"`parts` has no {' or '.join(users)}", "add such a part to `parts`")

    @property
    def served_bits(self) -> float:
        return max(self.format(name).bits_per_value for name in self.formats or ("nvfp4",))

    def format(self, name: str) -> emu.Format:
        return emu.get_format(name, block_size=self.block_size)

    def arms(self) -> list[Arm]:
        """Return what is scored, with the base model first, and those that share their weights together."""
        arms = [Arm(name, scheme, self.method) for name in self.formats for scheme in self.schemes]
        if self.hadamard:
            arms += [Arm(name, self.schemes[-1], self.method, rotated=True) for name in self.formats]
        baselines = [
            Recipe(format=name, method="rtn" if name == "fp8" else self.method) for name in self.baselines
        ]
        for each in (*baselines, *self.recipes):
            scheme = BASELINE_SCHEMES.get(each.format, each.scheme)
            arms += [
                Arm(each.format, own, each.method, each.bits)
                for own in ([scheme] if scheme else self.schemes)
            ]
        names = [each.name for each in self.checkpoints]
        for checkpoint in self.checkpoints:
            name = checkpoint.name if names.count(checkpoint.name) == 1 else str(checkpoint.source)
            arms.append(Arm(name, CHECKPOINT, checkpoint=checkpoint))
        return list(dict.fromkeys([Arm(), *arms]))
