"""The hardware view's jobs: training under the paper's rule, and at a fixed temperature."""

import math
from functools import partial
from typing import Any

from hwbed.core.study import Context
from hwbed.methods.aes.agents import PPO
from hwbed.methods.aes.study import arms
from hwbed.methods.aes.study.claims import HEADLINE
from hwbed.methods.aes.study.learners import agent_for, global_streams_kept, planned_updates
from hwbed.methods.aes.study.settings import LEARNERS, Aes
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms

_COLLECTED = 256
"""Transitions in the replay buffer that a priced update draws from."""
_MOST_A_ROUND = 32


def _with_options(settings: Aes, **options: Any) -> Aes:
    learner = settings.learner.model_copy(update={"options": settings.learner.options | options})
    return settings.model_copy(update={"learner": learner})


def jobs(settings: Aes, context: Context) -> Jobs:
    learner = settings.learner
    ours = arms.Candidate(arms.TUNED, max(learner.kappa_grid))
    rival = arms.Candidate(arms.FIXED, max(learner.fixed_grid))
    with agent_for(settings, "steady", ours, context) as planned:
        updates, seen = planned_updates(planned, settings.rounds), planned.get_env()
        assert seen
        observations: Any = seen.reset()
    if isinstance(planned, PPO):
        each = 1
    else:
        every: Any = planned.train_freq
        asked = planned.gradient_steps if planned.gradient_steps >= 0 else every.frequency * learner.copies
        each = min(asked, _MOST_A_ROUND)

    def training(candidate: arms.Candidate, batch: int) -> Call:
        if isinstance(planned, PPO):  # A rollout of one minibatch
            own = _with_options(settings, n_steps=math.ceil(batch / learner.copies), n_epochs=1)
            own = _with_options(own, batch_size=own.learner.options["n_steps"] * learner.copies)
            collected, arguments = 1, []
        else:
            collected, arguments = min(_COLLECTED, settings.task.steps), [each, batch]
            own = _with_options(
                settings, learning_starts=collected + learner.copies, buffer_size=2 * collected
            )
        with agent_for(own, "steady", candidate, context) as agent:
            train = partial(agent.learn(collected).train, *arguments)
        return Call(global_streams_kept()(train))

    def acting(_: int) -> Call:
        return Call(global_streams_kept()(partial(planned.predict, observations)))

    terms = Terms(
        method="AES",
        baseline="a fixed temperature",
        job=f"{settings.task.steps:,} steps of {LEARNERS[learner.name]} on {settings.task.label}",
        batch_key="learner.options.batch_size",
        batch=planned.batch_size,
        gain=HEADLINE,
        left_out="the environment's steps, and the schedule's own arithmetic, which run on the CPU",
    )
    return Jobs(
        terms,
        [
            Step("an update", partial(training, ours), method=updates / each),
            Step("an update at a fixed temperature", partial(training, rival), baseline=updates / each),
            Step("choosing actions", acting, settings.rounds, settings.rounds, "not"),
        ],
    )
