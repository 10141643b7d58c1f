"""The last token's attention weights from one layer, whether the layer is eager or fused.

A fused kernel returns no weights. So its arguments are read on their way in, and the one row that the
index needs is computed beside it. The kernel still runs as it would have, and its result is untouched.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hwbed.core.errors import InputError

_READABLE = ("sdpa", "eager")
_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")


def last_attention_layer(decoder: Any) -> Any:
    layers = [
        module
        for name, module in decoder.named_modules()
        if type(module).__name__.endswith("Attention") and "cross" not in name
    ]
    if not layers:
        raise InputError(f"{type(decoder).__name__} has no attention layer, and the index needs one.")
    if (kernel := decoder.config._attn_implementation) not in _READABLE:
        raise InputError(
            f"the monitor cannot read {kernel} attention. Call model.set_attn_implementation('sdpa') first."
        )
    return layers[-1]


def run_and_read(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, torch.Tensor | None]:
    """Run a layer. Return its output, and the last token's weights averaged over heads: [rows, keys]."""
    rows, tokens = (args[0] if args else kwargs["hidden_states"]).shape[:2]
    with _SdpaReader(tokens) as reader:
        output = forward(*args, **kwargs)
    if reader.weights:  # Two calls are some other kind of attention, such as a difference of two.
        return output, reader.weights[0] if len(reader.weights) == 1 else None
    maps = output[1] if isinstance(output, tuple) and len(output) > 1 else None
    if not isinstance(maps, torch.Tensor) or maps.ndim != 4 or (len(maps), maps.shape[2]) != (rows, tokens):
        return output, None
    return output, maps[:, :, -1].float().mean(1)


class _SdpaReader(TorchFunctionMode):
    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self.weights: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            given = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs
            with torch.autocast(given["query"].device.type, enabled=False):
                self.weights.append(_last_weights(given, self._tokens))
        return func(*args, **kwargs)


def _last_weights(given: dict[str, Any], tokens: int) -> torch.Tensor:
    query, key, mask = given["query"], given["key"], given.get("attn_mask")
    # For a lone token, transformers may lay the heads that share a key along the query's token axis.
    last = slice(None) if tokens == 1 else slice(-1, None)
    chosen = query[:, :, last].float()  # [rows, heads, 1, width], or [rows, key heads, group, width]
    grouped = chosen.reshape(len(key), key.shape[1], -1, key.shape[-1])
    scale = query.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
    scores = (grouped @ key.float().mT * scale).reshape(*chosen.shape[:3], -1)
    if mask is not None:
        mask = mask[..., last, :]
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if given.get("is_causal"):
        scores[..., tokens:] = -torch.inf
    weights: torch.Tensor = scores.softmax(-1).mean((1, 2))
    return weights
