"""A sampler's exact distribution, by dynamic programming over every state."""

import numpy as np
from scipy.special import logsumexp

from hwbed.core.arguments import require_count
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.ace.environment import Environment, Space, States
from hwbed.methods.ace.graph import enumerate_states
from hwbed.methods.ace.sampler import Sampler
from hwbed.methods.ace.walks import probabilities

_REWARDS_AT_ONCE = 4096


class TooManyStates(InputError):
    """The environment is too large to list."""


class Exact:
    """Lists every object and evaluates its reward, once. More than `max_states` states are refused first."""

    def __init__(self, environment: Environment, *, max_states: int = 200_000) -> None:
        require_count("max_states", max_states)
        space = Space(environment)
        if (graph := enumerate_states(space, max_states)) is None:
            raise TooManyStates(
                f"there are more than {max_states:,} states. Raise max_states, or count modes."
            )
        self._graph, self._finished = graph, graph.forward_mask[:, -1]
        self.objects: States = graph.states[self._finished]
        batches = np.array_split(self.objects, -(-len(self.objects) // _REWARDS_AT_ONCE))
        log_rewards = np.concatenate([space.log_reward(batch) for batch in batches])
        self.log_z = float(logsumexp(log_rewards))
        self.target: Floats = np.exp(log_rewards - self.log_z)
        """R/ΣR, for each of `objects`."""

    def probabilities(self, sampler: Sampler) -> Floats:
        """Return the chance that the sampler draws each of `objects`."""
        network, graph = sampler._network, self._graph
        if (network.space.inputs, network.space.stop) != (graph.features.shape[1], graph.children.shape[1]):
            raise InputError("the sampler was trained on an environment with other features or actions.")
        policy = probabilities(network.forward_logits(graph.features), graph.forward_mask)
        return graph.stopping_probabilities(policy)[self._finished]

    def total_variation(self, sampler: Sampler) -> float:
        """Return ½ Σ |P(x) − R(x)/ΣR|."""
        return float(np.abs(self.probabilities(sampler) - self.target).sum() / 2)
