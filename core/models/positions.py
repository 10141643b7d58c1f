"""The longest request that a config allows, and the tables of its rotary embeddings, as vLLM derives them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hwbed.core.models.blocks.attention import head_width
from hwbed.core.models.blocks.family import SLIDING, Site
from hwbed.core.models.hf_config import Config

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_YARN = ("yarn", "deepseek_yarn", "deepseek_llama_scaling")
_KEEP_THE_LENGTH = (*_YARN, "su", "longrope", "llama3", "proportional")


def _ropes(config: Config) -> dict[str, Config]:
    """Return the rotary settings of each type of layer, or under "" those of all layers."""
    rope = config.part("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    return {key: rope.part(key) for key in rope.written() if isinstance(rope.get(key), dict)} or {"": rope}


def _type(rope: Config) -> str:
    return rope.text("rope_type") or rope.text("type", "default")


def _is_gemma3(config: Config) -> bool:
    """Its `max_position_embeddings` is already scaled."""
    return "gemma3" in config.text("model_type")


def _stated_length(config: Config) -> int:
    lengths = [config.size(key) for key in _LENGTH_KEYS if config.get(key) is not None]
    return config.size("model_max_length", otherwise=0) or min(lengths or [config.size(_LENGTH_KEYS[0])])


def max_length(config: Config) -> int:
    factor = 1.0
    for rope in _ropes(config).values():
        if _type(rope) not in _KEEP_THE_LENGTH and not _is_gemma3(config):
            factor = rope.number("factor", factor)
    return max(int(_stated_length(config) * factor), 1)


def _stretched(rope: Config, config: Config) -> int:
    original = rope.size("original_max_position_embeddings", otherwise=_stated_length(config))
    return int(rope.number("factor", 1) * original)


def yarn_length(config: Config) -> int:
    lengths = [_stretched(rope, config) for rope in _ropes(config).values() if _type(rope) in _YARN]
    return 0 if _is_gemma3(config) else max(lengths, default=0)


class _Table(NamedTuple):
    """The cosines and sines of every position. Layers with equal tables share one."""

    use: str
    positions: int
    width: int
    element_bytes: int = 2


def rope_bytes(sites: Iterable[Site]) -> int:
    tables = {table for site in sites for table in _tables(site)}
    return sum(table.positions * table.width * table.element_bytes for table in tables)


def _tables(site: Site) -> Iterator[_Table]:
    config, ropes = site.config, _ropes(site.config)
    if site.family.positions in ("learned", "none") or config.get("position_embedding_type") == "nope":
        return
    longest = config.size("max_position_embeddings", otherwise=_stated_length(config))
    rope = ropes.get(site.kind) or ropes.get("compress") or next(iter(ropes.values()))
    width = _rotary_width(config, rope)
    if config.get("compress_rope_theta"):  # DeepSeek-V4 keeps its two in 32 bits.
        local = site.kind == SLIDING
        yield _Table(
            "local" if local else "global", longest if local else _positions(rope, config, longest), width, 4
        )
    elif site.kind == SLIDING and site.family.positions == "two rotaries":
        yield _Table("local", longest, width)
    else:
        yield _Table("global", _positions(rope, config, longest), width)
        if config.get("index_topk") and not config.flag("indexer_rope_interleave"):
            yield _Table("indexer", _positions(rope, config, longest), width)


def _rotary_width(config: Config, rope: Config) -> int:
    if stated := config.size("qk_rope_head_dim", "rotary_dim", otherwise=0):
        return stated
    if _type(rope) == "proportional":  # Gemma 4 pads its table to the whole head.
        return head_width(config)
    return int(
        head_width(config) * rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    )


def _positions(rope: Config, config: Config, longest: int) -> int:
    kind = _type(rope)
    if kind in _YARN:
        return _stretched(rope, config)
    if kind in ("su", "longrope"):  # a short table and a long one
        return longest + config.size("original_max_position_embeddings", otherwise=0)
    if kind == "linear" or (kind == "dynamic" and rope.get("alpha") is None):
        return int(longest * rope.number("factor", 1))
    if rope.get("mrope_section") and not rope.flag("mrope_interleaved"):  # Qwen2-VL leaves room for video.
        return 4 * longest
    return longest
