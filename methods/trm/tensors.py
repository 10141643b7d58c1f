"""Checks on a trainer's tensors. Values are looked at only where the response mask is set."""

import torch
from torch import Tensor

from hwbed.core.errors import InputError

_ROUNDING = 0.01  # A log-probability from 16-bit arithmetic may be a little above 0.


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a torch tensor; got {type(value).__name__}.")


def checked_mask(response_mask: Tensor) -> Tensor:
    """Return the mask as booleans."""
    require_tensor("response_mask", response_mask)
    if response_mask.ndim != 2 or not response_mask.numel():
        shape = list(response_mask.shape)
        raise InputError(f"response_mask must be [responses, tokens], and not empty; got {shape}.")
    if response_mask.dtype != torch.bool:
        refuse((response_mask != 0) & (response_mask != 1), "response_mask is neither 0 nor 1")
    return response_mask.bool()


def require_aligned(name: str, values: Tensor, mask: Tensor, *, vocabulary: bool = False) -> None:
    """Refuse a tensor without an entry, or a row of logits, for each position of the mask."""
    require_tensor(name, values)
    if values.shape[:2] != mask.shape or values.ndim != 2 + vocabulary or not values.numel():
        wanted = f"[{mask.shape[0]}, {mask.shape[1]}{', vocabulary' if vocabulary else ''}]"
        raise InputError(f"{name} must be {wanted}, to match response_mask; got {list(values.shape)}.")
    if values.device != mask.device:
        raise InputError(f"{name} is on {values.device}, and response_mask on {mask.device}.")


def refuse(faulty: Tensor, fault: str, remedy: str = "") -> None:
    """Raise for the first position that is set in `faulty`, [responses, tokens]."""
    if faulty.any() and not faulty.is_meta:  # A step that is only being priced has no values.
        row, position = faulty.nonzero()[0].tolist()
        raise InputError(f"{fault} at response {row}, token {position}. {remedy}".strip())


def working_dtype(values: Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32)


def inside(name: str, values: Tensor, mask: Tensor) -> Tensor:
    """Return the values in at least float32, with zeros for padding. No gradient reaches the padding."""
    require_aligned(name, values, mask)
    values = torch.where(mask, values.to(working_dtype(values)), 0)
    refuse(values.isnan(), f"{name} is NaN")
    return values


def log_ratios(log_probs: Tensor, rollout_log_probs: Tensor, mask: Tensor) -> Tensor:
    """Return ln ρ, with zeros for padding. It is −∞ at a token that the trainer rules out."""
    new = inside("log_probs", log_probs, mask)
    old = inside("rollout_log_probs", rollout_log_probs, mask).detach()
    for name, values in (("log_probs", new), ("rollout_log_probs", old)):
        refuse(values > _ROUNDING, f"{name} is above 0", "Give log-probabilities, not logits or losses.")
    refuse(old.isinf(), "rollout_log_probs is -inf", "The rollout policy cannot have sampled that token.")
    return new - old
