"""What a quantization method answers, and the modules that it is asked about."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from hwbed.core.models.hf_config import Config
from hwbed.core.models.layers import Precision


class Module(NamedTuple):
    """A matrix, all the routed experts of a layer, or the head."""

    kind: Literal["linear", "experts", "head"]
    names: tuple[str, ...]
    """Each way to spell its whole name: under a wrapper too, and as the product that it is fused into."""
    inner_names: tuple[str, ...] = ()
    """Of experts, the names of the first one's last matrix."""
    in_mtp: bool = False


class Scheme(NamedTuple):
    method: str
    """As vLLM names it."""
    precision: Callable[[Module], Precision]
    fp8_kv: bool = False
    notes: tuple[str, ...] = ()


def group_size(config: Config, *keys: str) -> int:
    """Return how many inputs share a scale, or 0 for a whole row, which configs write as -1."""
    return 0 if any(config.get(key) == -1 for key in keys) else config.size(*keys, otherwise=0)


def bit_width(config: Config, *keys: str) -> int:
    bits = config.size(*keys)
    if bits > 16:
        raise config.error(keys[0], f"expected at most 16 bits, got {bits}.")
    return bits


def block_shape(config: Config, key: str) -> tuple[int, int]:
    sides = config.items(key)
    if len(sides) != 2:
        raise config.error(key, f"expected two sizes, such as [128, 128], got {len(sides)}.")
    outputs, inputs = (config.fixing(**{key: side}).size(key) for side in sides)
    return outputs, inputs
