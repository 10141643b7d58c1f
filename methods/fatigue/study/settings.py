"""The settings of the `fatigue-index` study."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from hwbed.core.errors import Key
from hwbed.core.settings import (
    Because,
    Count,
    Distinct,
    NonNegative,
    OpenShare,
    Settings,
    Share,
    require_distinct,
)
from hwbed.emu.settings import FormatName
from hwbed.methods.shared.language.records import RecordsSetting
from hwbed.methods.shared.language.settings import LanguageWorkload

_Counts = Annotated[tuple[Count, ...], AfterValidator(require_distinct)]


class Decoding(Settings):
    """A way to choose tokens. The model's own generation_config.json is not used."""

    temperature: NonNegative = 1.0
    """0 is greedy."""
    top_p: Share = 0.95
    """Sampling keeps the likeliest tokens that together have this much probability."""

    @property
    def name(self) -> str:
        return f"top-p {self.top_p:g}, T {self.temperature:g}" if self.temperature else "greedy"

    def unused(self) -> Iterator[tuple[Key, str]]:
        if not self.temperature:
            yield ("top_p",), Because("a temperature of 0 is greedy", "raise `temperature`")


class LongContext(Settings):
    """Asks each question with its evidence among unrelated text, under the first decoding."""

    filler_tokens: _Counts = (256, 1024, 1536)
    """Lengths of that text, with the evidence in the middle. The median length is also tried with the
    evidence at the front and at the end. An empty list leaves these tests out."""
    prompts: Count = 32
    """Questions in each repeat."""
    new_tokens: Count = Field(default=120, ge=5)
    """Tokens in each reply."""

    @property
    def arms(self) -> list[tuple[int, str]]:
        lengths = sorted(self.filler_tokens)
        moved = [(lengths[len(lengths) // 2], place) for place in ("front", "end") if lengths]
        return [(length, "middle") for length in lengths] + moved

    def unused(self) -> Iterator[tuple[Key, str]]:
        if not self.filler_tokens:
            yield from (
                ((name,), Because("`filler_tokens` is empty", "list some `filler_tokens`"))
                for name in ("prompts", "new_tokens")
            )


class Overhead(Settings):
    """Times greedy decoding with and without the monitor, in turns."""

    batch_sizes: _Counts = (1, 8)
    """An empty list leaves this test out."""
    rounds: Count = Field(default=12, ge=2)
    """Each round times every arm once."""
    prompt_tokens: Count = Field(default=64, ge=2)
    """Tokens in each prompt. Reading them is not timed."""
    decode_steps: Count = Field(default=8, ge=2)
    """Steps in one timed run."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        if not self.batch_sizes:
            names = ("rounds", "prompt_tokens", "decode_steps")
            yield from (
                ((name,), Because("`batch_sizes` is empty", "list some `batch_sizes`")) for name in names
            )


_DECODINGS: Any = ({}, {"temperature": 0.6}, {"temperature": 0})


class Fatigue(LanguageWorkload):
    """Does the Fatigue Index find degenerate text better than entropy alone, and at what cost?"""

    questions: RecordsSetting | None = None
    """A SQuAD file, or a table with question, answer and context. By default, questions on invented facts."""
    text: RecordsSetting | None = None
    """Prose that people wrote. Its first half calibrates; its second tests the alerts and is the filler.
    By default, the language reference that comes with Python."""
    prompts: Count = Field(default=32, ge=2)
    """Questions in each repeat, asked without their evidence. Each repeat takes new ones while they last."""
    new_tokens: Count = Field(default=120, ge=5)
    """Tokens in each reply. The end of text is suppressed, so that all are as long."""
    decodings: Distinct[Decoding] = Field(default=_DECODINGS, validate_default=True)
    """Each answers the same questions. The first, by default the paper's, is that of the stress tests."""
    severe: OpenShare = 0.5
    """A reply is degenerate when at least this share of its trigrams are repeats."""
    calibration_windows: Count = 64
    """Pieces of the text that calibrate. As many more test the alerts."""
    formats: Annotated[tuple[FormatName, ...], AfterValidator(require_distinct)] = ("mixfp4", "nvfp4")
    """4-bit weight formats to emulate, from `hwbed list`. An empty list leaves this test out."""
    context: LongContext = LongContext()
    repeat_stress: bool = True
    """Run the formats and the long contexts in every repeat, and not in the first alone."""
    overhead: Overhead = Overhead()
    batch_size: Count = 32
    """Rows that are generated at once."""
