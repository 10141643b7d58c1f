"""The protocol that a user's environment follows, and the guarded view of it that the library calls."""

from collections.abc import Callable, Hashable
from traceback import extract_tb
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from hwbed.core.arguments import require_count
from hwbed.core.arrays import Floats, Mask
from hwbed.core.errors import InputError

States = NDArray[Any]
Indices = NDArray[np.intp]

_MAX_STEPS = 1000
_REQUIRED = ("start", "forward_mask", "step", "backward_mask", "backward_step", "features", "log_reward")


class Environment(Protocol):
    """Builds an object by A actions, and a last one that stops. A state is a row of whole numbers.

    Every method takes a numpy batch `states[n, size]`, which it may overwrite, and returns an array or a
    tensor. No state may be reached from itself. A state and the action that led to it must fix its parent.

    Two members are optional. `max_steps` bounds the actions before the stop, and is 1,000 by default.
    `modes(states)` names the mode that each object belongs to, by any hashable value, or None.
    """

    @property
    def start(self) -> ArrayLike:
        """The empty object, as [size]. States keep its dtype."""

    def forward_mask(self, states: States, /) -> ArrayLike:
        """Return the allowed actions, as booleans [n, A + 1]. The last column allows stopping."""

    def step(self, states: States, actions: Indices, /) -> ArrayLike:
        """Return the states after these allowed actions. None of them is the stop."""

    def backward_mask(self, states: States, /) -> ArrayLike:
        """Return the actions that can have led here, as booleans [n, A]."""

    def backward_step(self, states: States, actions: Indices, /) -> ArrayLike:
        """Return the states before these actions."""

    def features(self, states: States, /) -> ArrayLike:
        """Return the policies' input, as [n, features]."""

    def log_reward(self, states: States, /) -> ArrayLike:
        """Return log R of finished objects, as finite numbers [n]."""


def shown(state: States) -> str:
    return np.array2string(state, separator=", ", threshold=40, max_line_width=10_000)


def _array(value: Any) -> NDArray[Any]:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    return np.asarray(value)


class Space:
    """An environment whose every answer is checked for shape and type."""

    def __init__(self, environment: Environment) -> None:
        if isinstance(environment, type):
            raise InputError(f"{environment.__name__} is a class. Give an instance of it.")
        if missing := [name for name in _REQUIRED if not hasattr(environment, name)]:
            raise InputError(f"the environment has no {', '.join(f'`{name}`' for name in missing)}.")
        self.environment = environment
        self.start: States = _array(environment.start).copy()
        if self.start.ndim != 1 or not self.start.size or self.start.dtype.kind not in "iub":
            raise InputError(
                "the environment's `start` must be one row of whole numbers; got the shape "
                f"{list(self.start.shape)} of {self.start.dtype}."
            )
        self.max_steps: int = getattr(environment, "max_steps", _MAX_STEPS)
        require_count("the environment's `max_steps`", self.max_steps)
        self.stop = self._width("forward_mask", "actions + 1", least=2) - 1
        """The action that stops, which is also the number of the others."""
        self.inputs = self._width("features", "features", least=1)

    def _call(self, name: str, read: Callable[[Any], Any], *arrays: NDArray[Any]) -> Any:
        try:
            return read(getattr(self.environment, name)(*(array.copy() for array in arrays)))
        except Exception as error:
            own = extract_tb(error.__traceback__)[1:2]
            place = "".join(f" ({f.filename}, line {f.lineno})" for f in own if f.filename != __file__)
            raise InputError(f"the environment's `{name}` fails: {error!r}{place}.") from error

    def _width(self, name: str, columns: str, *, least: int) -> int:
        shape = self._call(name, _array, np.stack([self.start] * 2)).shape
        if len(shape) != 2 or shape[0] != 2 or shape[1] < least:
            raise InputError(f"`{name}` must return [n, {columns}]; for 2 states it gave {list(shape)}.")
        return int(shape[1])

    def _ask(self, name: str, shape: tuple[int, ...], *arrays: NDArray[Any]) -> NDArray[Any]:
        answer: NDArray[Any] = self._call(name, _array, *arrays)
        if answer.dtype.kind not in "iubf":
            raise InputError(f"`{name}` must return an array of numbers; it gave {answer.dtype} values.")
        if answer.shape != shape:
            hint = " It has no column for the stop." if name == "backward_mask" else ""
            raise InputError(f"`{name}` must return the shape {list(shape)}; got {list(answer.shape)}.{hint}")
        return answer

    def _mask(self, name: str, states: States, width: int) -> Mask:
        mask = self._ask(name, (len(states), width), states)
        if mask.dtype != bool:
            raise InputError(f"`{name}` must return booleans, true where allowed; got {mask.dtype}.")
        return mask

    def _moved(self, name: str, states: States, actions: Indices) -> States:
        moved = self._ask(name, states.shape, states, actions)
        if moved.dtype == states.dtype:
            return moved.copy()  # The environment may reuse its buffer.
        with np.errstate(invalid="ignore"):
            kept = moved.astype(states.dtype)
        if (lost := (kept != moved).any(1)).any():
            state = shown(moved[lost][0])
            raise InputError(f"`{name}` gave {state}, which `start`'s {kept.dtype} cannot hold.")
        return kept

    def _finite(self, name: str, states: States, values: NDArray[Any], remedy: str = "") -> None:
        if not (finite := np.isfinite(values)).all():
            place = tuple(np.argwhere(~finite)[0])
            raise InputError(f"`{name}` is {values[place]} at {shown(states[place[0]])}.{remedy}")

    def forward_mask(self, states: States) -> Mask:
        mask = self._mask("forward_mask", states, self.stop + 1)
        if not (alive := mask.any(1)).all():
            raise InputError(
                f"`forward_mask` allows nothing at {shown(states[~alive][0])}. Allow the stop there, in the "
                "last column, or forbid the actions that lead there."
            )
        return mask

    def backward_mask(self, states: States) -> Mask:
        mask = self._mask("backward_mask", states, self.stop)
        if (wrong := mask.any(1) == (states == self.start).all(1)).any():
            state = states[wrong][0]
            if (state == self.start).all():
                raise InputError("`backward_mask` gives the start a parent. It must have none.")
            raise InputError(f"`backward_mask` gives {shown(state)} no parent, and it is not the start.")
        return mask

    def step(self, states: States, actions: Indices) -> States:
        return self._moved("step", states, actions)

    def backward_step(self, states: States, actions: Indices) -> States:
        return self._moved("backward_step", states, actions)

    def features(self, states: States) -> NDArray[np.float32]:
        with np.errstate(over="ignore"):
            values = self._ask("features", (len(states), self.inputs), states).astype(np.float32)
        self._finite("features", states, values)
        return values

    def log_reward(self, states: States) -> Floats:
        values = self._ask("log_reward", (len(states),), states).astype(np.float64)
        self._finite("log_reward", states, values, " It must be finite: give a reward of 0 a small floor.")
        return values

    @property
    def shape(self) -> dict[str, object]:
        """What a saved file notes of its environment, to refuse another."""
        return {"actions": self.stop, "features": self.inputs, "start": tuple(map(int, self.start))}

    @property
    def has_modes(self) -> bool:
        return hasattr(self.environment, "modes")

    def modes(self, states: States) -> set[Hashable]:
        """Return the modes that these objects belong to."""
        if not self.has_modes:
            return set()
        names = self._call("modes", lambda n: n.tolist() if hasattr(n, "tolist") else list(n), states)
        if len(names) != len(states) or not all(isinstance(name, Hashable) for name in names):
            raise InputError("`modes` must return one hashable name for each state, or None for no mode.")
        if any(isinstance(name, bool | np.bool_) or name != name for name in names):
            raise InputError("`modes` must name each object's mode, or give None; got a boolean or NaN.")
        return set(names) - {None}

    def endless(self, state: States, direction: str) -> InputError:
        cause = "Bound the objects' size" if direction == "forward" else "Allow only real parents"
        return InputError(
            f"a {direction} trajectory has not ended after {self.max_steps:,} steps, at {shown(state)}. "
            f"{cause} in `{direction}_mask`, or raise the environment's `max_steps`."
        )
