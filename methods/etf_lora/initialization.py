"""The one call that starts a peft model's LoRA adapters from frames."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError, require_choice
from hwbed.methods.etf_lora import geometry
from hwbed.methods.etf_lora.adapters import Site, find_sites
from hwbed.methods.etf_lora.frames import STEPS, Frame, build_frame, drawn


def _norms(site: Site, norm: str) -> list[float]:
    """Return the Frobenius norm for each of a site's matrices."""
    matrices = site.matrices(site.random)
    if norm == "unit":
        return [math.sqrt(matrices.shape[2])] * site.blocks
    norms: list[float] = matrices.cpu().double().norm(dim=(1, 2)).tolist()
    if not all(0 < each < math.inf for each in norms):
        raise InputError(f"{site.name} has a zero, NaN or infinite norm to keep. Pass norm='unit'.")
    return norms


def _stream(site: Site, embeddings: Sequence[Site], seed: int) -> np.random.Generator:
    """Return a stream that follows the site's name. A head that is tied to an embedding takes that one's."""
    tied = (e for e in embeddings if e.adapter == site.adapter and e.random.cpu().equal(site.random.cpu()))
    name = f"{site.adapter} {next(tied, site).name}"
    return np.random.default_rng([seed, int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])])


def _drawn(site: Site, frame: Frame | None, norms: Sequence[float], rng: np.random.Generator) -> Tensor:
    _, rank, width = site.matrices(site.random).shape
    blocks = [drawn(frame, rank, width, rng) for _ in norms]
    scaled = [block * (norm / block.norm()) for block, norm in zip(blocks, norms, strict=True)]
    return torch.stack(scaled).reshape(site.random.shape).to(site.random)


def _described(site: Site, frame: Frame | None, values: Tensor) -> dict[str, Any]:
    stored = site.matrices(values)[0]
    precise = stored.cpu().double()
    rank, width = stored.shape
    return {
        "layer": site.name,
        "adapter": site.adapter,
        "rank": rank,
        "width": width,
        "construction": frame.construction if frame else "Gaussian",
        "exact": bool(frame and frame.exact),
        "coherence": geometry.coherence(stored[:, stored.any(dim=0)]),  # float16 can round an entry to 0.
        "welch_bound": geometry.welch_bound(rank, width),
        "lower_bound": geometry.lower_bound(rank, width),
        "tightness_error": geometry.tightness_error(precise),
        "weakest_input": geometry.weakest_input(precise),
        "norm": float(precise.norm()),
    }


def _write_all(writes: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Write every tensor, or none."""
    before = [(target, target.clone()) for target, _ in writes]
    try:
        for target, values in writes:
            target.copy_(values)
    except BaseException:
        with torch.inference_mode():  # In this mode, even an inference tensor can be written.
            for target, values in before:
                target.copy_(values)
        raise


def initialize(
    model: torch.nn.Module,
    *,
    adapter: str | Sequence[str] | None = None,
    kind: Literal["frame", "gaussian"] = "frame",
    norm: Literal["keep", "unit"] = "keep",
    seed: int = 0,
    steps: int = STEPS,
    discard: bool = False,
    progress: Callable[[float], None] | None = None,
) -> pd.DataFrame:
    """Replace each LoRA layer's A with a frame, in place. B is zero, so the model's outputs do not change.

    In an embedding, where peft zeroes A, the frame goes in B. Layers of one shape share the work of
    `build_frame`, which takes `steps`, and each gets its own random rotation, order and signs.

    - `adapter`: a name or several. By default, the active ones.
    - `kind`: "gaussian" draws the control, a Gaussian matrix of the same norm.
    - `norm`: "keep" keeps each layer's Frobenius norm, and so what your learning rate means. "unit" gives
      columns of length 1: √(3·width/rank) times peft's default, which acts like a larger learning rate.
    - `discard`: also reset an adapter whose B is not zero, losing what it learned. Otherwise it is refused.
    - `progress`: takes the share of layers done.

    Returns a row for each layer and adapter, measured on the values as they are stored; of fused experts, on
    the first. Raises `InputError` for what it cannot use. After any error the model is unchanged.
    """
    require_choice("kind", kind, ("frame", "gaussian"))
    require_choice("norm", norm, ("keep", "unit"))
    require_count("seed", seed, least=0)
    require_count("steps", steps, least=0)
    if not isinstance(discard, bool):
        raise InputError(f"discard must be True or False; got {discard!r}.")
    sites = find_sites(model, adapter, discard=discard)
    norms = [_norms(site, norm) for site in sites]
    frames: dict[tuple[int, int], Frame] = {}
    embeddings = [site for site in sites if site.is_embedding]
    writes, rows = [], []
    for site, wanted in zip(sites, norms, strict=True):
        _, rank, width = site.matrices(site.random).shape
        if kind == "frame" and (rank, width) not in frames:
            frames[rank, width] = build_frame(rank, width, seed=seed, steps=steps, device=site.random.device)
        frame = frames.get((rank, width))
        values = _drawn(site, frame, wanted, _stream(site, embeddings, seed))
        writes.append((site.random, values))
        if discard:
            with torch.no_grad():
                writes.extend(site.resets())
        rows.append(_described(site, frame, values))
        if progress:
            progress(len(rows) / len(sites))
    report = pd.DataFrame(rows)
    _write_all(writes)
    return report
