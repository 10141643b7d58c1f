"""Checks the padded batches that the two modules take."""

from torch import Tensor

from hwbed.core.errors import InputError


def require_shape(name: str, tensor: Tensor, *shape: int | str) -> None:
    """A word in `shape` stands for any size above 0."""
    if tensor.ndim != len(shape) or any(
        size == 0 if isinstance(wanted, str) else size != wanted
        for size, wanted in zip(tensor.shape, shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise InputError(f"{name} must have the shape [{wanted}]; got {list(tensor.shape)}.")


def without_padding(name: str, tokens: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the tokens with zeros for padding, which may have held NaN, and the mask as booleans."""
    if mask is None:
        return tokens, None
    require_shape(name, mask, *tokens.shape[:2])
    mask = mask.bool()
    # On a GPU this test would stall every layer. There, a row of padding alone gives NaN.
    if mask.is_cpu and not mask.any(1).all():
        raise InputError(f"a row of {name} is all padding. The mask must be true at the real tokens.")
    return tokens.where(mask[..., None], 0), mask
