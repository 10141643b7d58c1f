"""The quantized models that the study compares: recipes, which it applies itself, and checkpoints."""

from dataclasses import dataclass

from hwbed.methods.shared.language.model import LanguageModel

NO_FORMAT, UNQUANTIZED = "unquantized", "w16a16"
TWO_PRODUCTS = "w4a4-mix"
"""NVFP4 inputs, whatever the weights. With MixFP4's, that takes two products on FP4 tensor cores."""
CHECKPOINT = "checkpoint"
BASELINE_SCHEMES = {"fp8": "w8a8", "int4": "w4a16"}


@dataclass(frozen=True)
class Arm:
    format: str = NO_FORMAT
    """Or a checkpoint's name."""
    scheme: str = UNQUANTIZED
    method: str = "rtn"
    bits: float | None = None
    rotated: bool = False
    checkpoint: LanguageModel | None = None

    @property
    def rounds_inputs(self) -> bool:
        return self.scheme in ("w4a4", TWO_PRODUCTS, "w8a8")

    @property
    def way(self) -> str:
        """All but the format, such as "W4A4, GPTQ"."""
        words = [self.scheme if self.checkpoint else self.scheme.upper()]
        if self.method == "gptq":
            words.append("GPTQ")
        if self.bits is not None:
            words.append(f"{self.bits:g} bits")
        if self.rotated:
            words.append("Hadamard")
        return ", ".join(words)

    @property
    def title(self) -> str:
        if self.scheme == UNQUANTIZED:
            return "the unquantized model"
        return f"the checkpoint {self.format}" if self.checkpoint else f"{self.format} at {self.way}"
