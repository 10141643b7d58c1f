"""Reaches the input and output of each product with a weight, those inside stacked experts included."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from hwbed.emu.models.matrices import Matrix, is_llama4_stack, is_transposed

if TYPE_CHECKING:
    from torch import Tensor

_TAPS, _HOOKS, _OWN_FORWARD = "_hwbed_taps", "_hwbed_hooks", "_hwbed_forward"
_INPUT_NAMES = ("input", "x")


class Tap:
    """What is done around one matrix's products. `expert` is None in an ordinary layer."""

    def before(self, x: "Tensor", expert: int | None) -> "Tensor":
        """Return the input to use."""
        return x

    def after(self, x: "Tensor", y: "Tensor", expert: int | None) -> None:
        """See the input that was used, and the output."""


def set_tap(matrix: Matrix, tap: Tap | None) -> Tap | None:
    """Give a matrix its one tap, or none, and return the one that it had. A copy of the model keeps it."""
    state = vars(matrix.module)
    if _TAPS not in state:
        _attach(matrix)
    earlier: Tap | None = state[_TAPS].pop(matrix.attribute, None)
    if tap is not None:
        state[_TAPS][matrix.attribute] = tap
    if not state[_TAPS]:
        _detach(state)
    return earlier


@contextmanager
def tapped(taps: Iterable[tuple[Matrix, Tap]]) -> Iterator[None]:
    earlier = [(matrix, set_tap(matrix, tap)) for matrix, tap in taps]
    try:
        yield
    finally:
        for matrix, tap in earlier:
            set_tap(matrix, tap)


def _attach(matrix: Matrix) -> None:
    module, state = matrix.module, vars(matrix.module)
    state[_TAPS] = {}
    if matrix.is_stack:
        state[_OWN_FORWARD] = state.get("forward")
        state["forward"] = functools.partial(
            _llama4_forward if is_llama4_stack(module) else _experts_forward, module
        )
    else:
        state[_HOOKS] = [
            module.register_forward_pre_hook(_before, with_kwargs=True),
            module.register_forward_hook(_after, with_kwargs=True),
        ]


def _detach(state: dict[str, Any]) -> None:
    del state[_TAPS]
    for hook in state.pop(_HOOKS, ()):
        hook.remove()
    if _OWN_FORWARD in state:
        state["forward"] = state.pop(_OWN_FORWARD)
        if state["forward"] is None:
            del state["forward"]


def _before(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    tap = vars(module)[_TAPS]["weight"]
    if args:
        return (tap.before(args[0], None), *args[1:]), kwargs
    return args, kwargs | {key: tap.before(kwargs[key], None) for key in _INPUT_NAMES if key in kwargs}


def _after(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any) -> None:
    for x in args[:1] or [kwargs[key] for key in _INPUT_NAMES if key in kwargs]:
        vars(module)[_TAPS]["weight"].after(x, y, None)


def _experts_forward(
    experts: Any, hidden_states: "Tensor", top_k_index: "Tensor", top_k_weights: "Tensor"
) -> "Tensor":
    """Run a stack an expert at a time. This is one more implementation of transformers' experts interface."""
    tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
    chosen, shares = top_k_index.reshape(len(tokens), -1), top_k_weights.reshape(len(tokens), -1)
    total = tokens.new_zeros(tokens.shape).float()
    for expert in sorted(set(chosen.flatten().tolist())):
        rows, ranks = (chosen == expert).nonzero(as_tuple=True)
        if experts.has_gate:
            inner = experts._apply_gate(_product(experts, "gate_up_proj", expert, tokens[rows]))
        else:
            inner = experts.act_fn(_product(experts, "up_proj", expert, tokens[rows]))
        output = _product(experts, "down_proj", expert, inner)
        if getattr(experts, "has_post_expert_norm", False):
            output = experts._apply_post_expert_norm(output, chosen[rows, ranks])
        total.index_add_(0, rows, (output * shares[rows, ranks, None]).float())
    return total.to(hidden_states.dtype).reshape(hidden_states.shape)


def _llama4_forward(experts: Any, hidden_states: "Tensor") -> "Tensor":
    """Each expert is given every token, as zeros unless it was chosen."""
    tokens = hidden_states.reshape(experts.num_experts, -1, hidden_states.shape[-1])
    total = tokens.new_zeros(tokens.shape)
    for expert, own in enumerate(tokens):
        if (rows := own.any(-1)).any():
            gate, up = _product(experts, "gate_up_proj", expert, own[rows]).chunk(2, -1)
            total[expert, rows] = _product(experts, "down_proj", expert, up * experts.act_fn(gate))
    return total.flatten(0, 1)


def _product(experts: Any, attribute: str, expert: int, x: "Tensor") -> "Tensor":
    tap, weight = vars(experts)[_TAPS].get(attribute, Tap()), getattr(experts, attribute)[expert]
    x = tap.before(x, expert)
    y: Tensor = x @ (weight if is_transposed(experts) else weight.T)
    if getattr(experts, "has_bias", False):
        y = y + getattr(experts, f"{attribute}_bias")[expert]
    tap.after(x, y, expert)
    return y
