"""The schedulers by name, with their settings."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import PlainValidator, ValidationInfo

from hwbed.core.errors import InputError, Key, suggest
from hwbed.core.io.documents import Document, inline
from hwbed.core.settings import Because, NonNegative, OpenShare, Settings, validate
from hwbed.methods.batching import policies
from hwbed.methods.batching.controller import initial_state
from hwbed.methods.batching.own_policy import own_name, own_policy, title_of
from hwbed.sim.engine.policy import Policy

_POLICIES = {
    "default": policies.stacks_own,
    "mb": policies.mixed,
    "eb": policies.exclusive,
    "eb+": policies.hybrid,
    "prefill-first": policies.prefill_first,
}


def scheduler_name(*more: str) -> PlainValidator:
    def choose(value: Any, info: ValidationInfo) -> str:
        if ".py" in str(value):
            return own_name(value, info)
        if str(value).lower() not in (known := (*_POLICIES, *more)):
            raise InputError(f"unknown scheduler '{inline(value)}'. {suggest(value, known)}")
        return str(value).lower()

    return PlainValidator(choose)


class Threshold(Settings):
    """How EB and EB+ are tuned."""

    theta: OpenShare | None = None
    """Fixes the share of free slots that starts a refill. By default it is estimated online."""
    theta_min: OpenShare = 0.01
    """A floor under the estimated threshold."""
    delta: NonNegative = 1e-5
    """EB+ enters EB to save this many seconds a token, and leaves on losing three times that."""

    def policy_for(self, name: str) -> Policy:
        if name not in _POLICIES:
            return own_policy(name)
        state = initial_state(theta=self.theta, theta_min=self.theta_min, delta=self.delta)
        return Policy(_POLICIES[name], state)

    def unused(self) -> Iterator[tuple[Key, str]]:
        if self.theta is not None:
            yield ("theta_min",), Because("`theta` fixes the threshold", "remove `theta`")


class Scheduler(Threshold):
    """A name, or `name` with settings."""

    shorthand: ClassVar[str] = "name"

    name: Annotated[str, scheduler_name()] = "default"
    """default (the stack's own), mb, eb, eb+, prefill-first, or your own as mine.py:name."""

    @property
    def title(self) -> str:
        return title_of(self.name)

    def policy(self) -> Policy:
        return self.policy_for(self.name)

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if self.name not in ("eb", "eb+"):
            yield from (
                ((key,), Because("only eb and eb+ have a threshold", "set scheduler.name to eb or eb+"))
                for key in ("theta", "theta_min")
            )
        if self.name != "eb+":
            yield ("delta",), Because("only eb+ switches modes", "set scheduler.name to eb+")


def scheduler(name: str, **settings: float) -> Policy:
    """Return "default" (the stack's own), "mb", "eb", "eb+", "prefill-first" or "mine.py:name".

    Keywords are `theta`, `theta_min` and `delta`.
    """
    chosen = validate(Scheduler, Document({"name": name, **settings}))
    for key, reason in chosen.unused():
        if key[0] in chosen.model_fields_set:
            raise InputError(f"this would have no effect: {reason}.", key=key)
    return chosen.policy()
