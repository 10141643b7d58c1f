"""Gymnasium wrappers that change an environment as training goes on. The agent is not told."""

from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym

from hwbed.core.arguments import require_count, require_number
from hwbed.core.errors import InputError, require_choice
from hwbed.methods.aes.patterns import PATTERNS, parts

Env = gym.Env[Any, Any]


class Drifting(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Keeps the clock. A subclass says what a position of the pattern does to the environment."""

    def __init__(self, env: Env, pattern: str, steps: int, **own: Any) -> None:
        """`own` holds a subclass's other arguments, so that Gymnasium can remake it from its spec."""
        require_choice("drift", pattern, PATTERNS)
        require_count("steps", steps)
        super().__init__(env)
        gym.utils.RecordConstructorArgs.__init__(
            self, pattern=pattern, steps=steps, _disable_deepcopy=True, **own
        )
        self._pattern, self._steps = pattern, steps
        self._applied: tuple[float, complex] | None = None
        self.clock = 0
        """The steps taken, over all episodes. Set it to resume a run, or to evaluate at some time."""
        self.frozen = False
        """While this is true the clock stands still, as it should in an evaluation."""

    @property
    def level(self) -> float:
        """Where the drift is now, from −1 to 1."""
        straight, turning = parts(self._pattern, self.clock, self._steps)
        return straight + turning.real

    def _apply(self, straight: float, turning: complex) -> None:
        raise NotImplementedError

    def _catch_up(self) -> None:
        if (position := parts(self._pattern, self.clock, self._steps)) != self._applied:
            self._apply(*position)
            self._applied = position

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._catch_up()
        self._applied = None  # The environment's reset may undo the change.
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._catch_up()
        self.clock += not self.frozen
        return self.env.step(action)


class Drift(Drifting):
    """Drifts any parameter. `hook(env.unwrapped, level)` sets it, given a level from −1 to 1.

    The hook is called many times, also before the first reset, so it should assign and not accumulate.
    `steps` is how many this copy of the environment takes in all of training. Over them, the level is:

    steady    0
    abrupt    +1, −1, +1, −1, +1, for a fifth each
    linear    a ramp from +1 to −1
    periodic  a cosine, five times round
    mixed     half of abrupt, and a quarter each of linear and periodic

    After `steps`, the ramp stays at its end and the others go on.
    """

    def __init__(
        self, env: Env, hook: Callable[[Any, float], object], pattern: str = "abrupt", *, steps: int
    ) -> None:
        if not callable(hook):
            raise InputError(f"the hook must be a function of the environment and a level; got {hook!r}.")
        super().__init__(env, pattern, steps, hook=hook)
        self._hook = hook

    def _apply(self, straight: float, turning: complex) -> None:
        self._hook(self.unwrapped, straight + turning.real)


def is_mujoco(env: Env) -> bool:
    return hasattr(getattr(env.unwrapped, "model", None), "body_mass")


class MujocoDrift(Drifting):
    """Multiplies every body's mass and inertia by 1 + mass × level, and sliding friction likewise.

    The paper's sizes are unknown. `Drift` describes `pattern` and `steps`.
    """

    def __init__(
        self, env: Env, pattern: str = "abrupt", *, steps: int, mass: float = 0.3, friction: float = 0.3
    ) -> None:
        if not is_mujoco(env):
            raise InputError(f"{env.unwrapped} has no MuJoCo model. Use Drift, with a hook.")
        for name, size in (("mass", mass), ("friction", friction)):
            require_number(name, size, zero=True)
            if size >= 1:
                raise InputError(f"{name} must drift by a share below 1, to stay positive; got {size}.")
        import mujoco

        super().__init__(env, pattern, steps, mass=mass, friction=friction)
        self._sizes = (mass, mass, friction, friction)
        self._originals = [values.copy() for values in self._parameters()]
        self._scratch = mujoco.MjData(self._model)

    @property
    def _model(self) -> Any:
        return self.unwrapped.model  # type: ignore[attr-defined]

    def _parameters(self) -> list[Any]:
        model = self._model
        return [model.body_mass, model.body_inertia, model.geom_friction[:, 0], model.pair_friction[:, :2]]

    def _apply(self, straight: float, turning: complex) -> None:
        import mujoco

        for values, original, size in zip(self._parameters(), self._originals, self._sizes, strict=True):
            values[:] = original * (1 + size * (straight + turning.real))
        # The solver keeps constants that follow from the masses. Remaking them overwrites a state.
        mujoco.mj_setConst(self._model, self._scratch)
