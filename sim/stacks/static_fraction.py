"""SGLang's three successive rules for `mem_fraction_static`, the share of memory for weights and KV.

`gpus` counts all that serve the model, and `ranks` those of data-parallel attention.
"""

from typing import Literal

Rule = Literal["by-gpus", "by-memory", "by-chunk"]

_PREFILL_GRAPH_TOKENS = ((4, 32, 4), (48, 256, 16), (288, 512, 32), (576, 1024, 64), (1280, 4096, 256))
"""The first size, the last and the step. Larger sizes go up by 512."""


def by_gpus(gpus: int) -> float:
    fractions = {16: 0.79, 8: 0.81, 4: 0.85, 2: 0.87, 1: 0.88}
    return next(fraction for least, fraction in fractions.items() if gpus >= least)


def by_memory(memory_mib: float, gpus: int, ranks: int) -> float:
    memory_gib = memory_mib / 1024
    if memory_gib < 35:
        reserved_gib = 2.8 + gpus / 10
    elif memory_gib < 90:
        reserved_gib = 9.5 + gpus / 2
    elif memory_gib < 160:
        reserved_gib = 12 + gpus / 2
    else:
        reserved_gib = 32
    if ranks > 1:
        reserved_gib += 4
    return round(1 - reserved_gib / memory_gib, 3)


def by_chunk(memory_mib: float, gpus: int, chunk_tokens: int, graphs_mib: float) -> float:
    reserved_mib = 512 + 1.5 * max(chunk_tokens, 2048) + 128 * gpus + graphs_mib
    if memory_mib > 60 * 1024:
        reserved_mib = max(reserved_mib, 10 * 1024)
    return round(1 - reserved_mib / memory_mib, 3)


def decode_graphs_mib(most_decodes: int, ranks: int) -> float:
    if ranks == 1:
        return 2 * most_decodes
    return most_decodes * (2 + ranks * (4.5 if most_decodes > 300 else 3))


def prefill_graphs_mib(chunk_tokens: int, latent: bool) -> float:
    if latent:
        return 1536
    spans = (*_PREFILL_GRAPH_TOKENS, (4608, chunk_tokens, 512))
    return 8 * sum(len(range(first, min(last, chunk_tokens) + 1, step)) for first, last, step in spans)
