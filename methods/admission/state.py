"""A gate's terms and state, and the JSON that they are saved as."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from hwbed.core.errors import InputError, require_choice
from hwbed.core.io.documents import read_json
from hwbed.core.settings import (
    Count,
    Distinct,
    FormatVersion,
    FormatVersion2,
    NonNegative,
    Positive,
    Settings,
    Whole,
    validate,
)
from hwbed.methods.admission.budget import SLOTS, Budget, Window
from hwbed.methods.admission.history import Errors
from hwbed.methods.admission.planning import Course
from hwbed.methods.admission.queues import Open, Queue
from hwbed.methods.admission.saddle import Column, Plan

HISTORY, PATIENCE = 8192, 100_000


class Terms(Settings):
    """A gate's arguments."""

    configurations: Distinct[str]
    budget: tuple[Positive, ...] = Field(min_length=1)
    horizon: Count
    most_reward: Positive
    most_consumption: tuple[Positive, ...]
    alpha: NonNegative
    dwell: Count
    renew_s: Positive | None = None
    switch_periods: NonNegative = 0
    paced: bool = False
    most_in_flight: dict[str, Count] = Field(default_factory=dict)
    capacity: dict[str, tuple[Positive | None, ...]] = Field(default_factory=dict)
    history: Annotated[Count, Field(ge=16)] = HISTORY
    patience: Count = PATIENCE

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in (*self.most_in_flight, *self.capacity):
            require_choice("configuration", name, self.configurations)
        for name, limits in self.capacity.items():
            if len(limits) != len(self.budget):
                problem = f"expected a list of {len(self.budget)}: a number or None for each resource."
                raise InputError(problem, key=("capacity", name))
        if self.switch_periods and self.dwell > 1:
            raise InputError("with switch_periods the gate works out its own turns.", key=("dwell",))
        if not self.paced and (self.renew_s or self.switch_periods):
            raise InputError("a gate with renew_s or switch_periods is always paced.", key=("paced",))
        return self


@dataclass(slots=True)
class State:
    """All that changes, apart from the samples, the open tickets and the random stream."""

    budget: Budget
    window: Window | None
    plan: Plan
    offers: list[NonNegative]
    """By configuration, as the next three are. They halve as the budget renews, so exploring never ends."""
    chosen: list[Whole]
    """Choices that have had no offer yet."""
    errors: list[Errors]
    queues: list[Queue]
    period: Whole = 0
    next_solve: Whole = 0
    is_open: bool = False
    """There is a plan. Until then nothing is admitted."""
    again: Whole | None = None
    """The choice to repeat, since its request was skipped."""
    live: Whole | None = None
    """The configuration whose turn it is, in a gate that dwells or counts its switches."""
    dwell_left: Whole = 0
    ready_at: Whole = 0
    """The period in which the last switch is expected to end."""
    turns: tuple[tuple[Whole, Whole], ...] = ()
    tickets: Whole = 0
    expired: Whole = 0
    """The last ticket that was given up."""

    @classmethod
    def new(cls, terms: Terms, window: Window | None) -> "State":
        count, zeros = len(terms.configurations), [0.0] * len(terms.budget)
        return cls(
            Budget(list(terms.budget), zeros.copy(), zeros.copy()),
            window,
            Plan(tuple(zeros), tuple(Column(index, None, 1 / count) for index in range(count))),
            [0.0] * count,
            [0] * count,
            [Errors([0.0, *zeros], [0.0, *zeros]) for _ in range(count)],
            [Queue(terms.most_in_flight.get(name)) for name in terms.configurations],
        )


class Saved(Settings):
    format_version: FormatVersion2
    terms: Terms
    state: State
    random: dict[str, Any]
    observed: tuple[tuple[float, ...], ...]
    """For each configuration, its latest requests' reward and then consumption, oldest first."""
    tickets: tuple[tuple[Count, Open], ...] = ()
    solving: tuple[Course, Whole] | None = None
    """The result of a solve that was under way, and the steps that it had left."""


class _Version1(Settings):
    format_version: FormatVersion
    terms: Terms
    period: Whole
    next_solve: Whole
    remaining: tuple[NonNegative, ...]
    reserved: tuple[NonNegative, ...]
    plan: Plan
    column: Column | None = None
    held: Whole
    hold_for: Whole
    random: dict[str, Any]
    observed: tuple[tuple[float, ...], ...]

    def migrated(self) -> Saved:
        """It kept every request. Its history is made large enough for them all."""
        offers = [len(each) // (1 + len(self.terms.budget)) for each in self.observed]
        terms = self.terms.model_copy(update={"history": max([HISTORY, *offers])})
        state = State.new(terms, None)
        state.budget.remaining, state.budget.reserved = list(self.remaining), list(self.reserved)
        state.plan, state.offers, state.period = self.plan, list(map(float, offers)), self.period
        state.next_solve, state.is_open = self.next_solve, self.next_solve > 0
        state.live, state.dwell_left = self.held, self.hold_for
        if self.column:
            state.again = self.column.configuration
            state.chosen = [int(index == state.again) for index in range(len(state.chosen))]
        return Saved.model_construct(
            format_version=2, terms=terms, state=state, random=self.random, observed=self.observed
        )


def _fits_together(saved: Saved) -> bool:
    terms, state, tickets = saved.terms, saved.state, [ticket for _, ticket in saved.tickets]
    count, width, budget = len(terms.configurations), len(terms.budget), state.budget
    courses = [Course(state.plan, state.turns), *([saved.solving[0]] if saved.solving else [])]
    plans = [course.plan for course in courses]
    columns = [column for plan in plans for column in plan.columns]
    by_configuration = [saved.observed, state.offers, state.chosen, state.errors, state.queues]
    by_resource = [
        *(budget.remaining, budget.reserved, budget.held, terms.most_consumption),
        *(prices for plan in plans for prices in (plan.prices, *plan.own_prices)),
        *(column.threshold for column in columns if column.threshold is not None),
        *(amounts for ticket in tickets for amounts in (ticket.consumption, ticket.charged)),
        *(sums[1:] for errors in state.errors for sums in (errors.estimated, errors.actual)),
    ]
    indices = [column.configuration for column in columns] + [ticket.configuration for ticket in tickets]
    indices += [state.again or 0, state.live or 0]
    indices += [index for course in courses for index, _ in course.turns]
    return (
        {len(each) for each in by_configuration} == {count}
        and {len(each) for each in by_resource} == {width}
        and set(indices) <= set(range(count))
        and all(plan.columns and len(plan.own_prices) in (0, count) for plan in plans)
        and all(len(each) % (1 + width) == 0 for each in saved.observed)
        and all(len(each) <= (1 + width) * terms.history for each in saved.observed)
        and [queue.in_flight for queue in state.queues]
        == [sum(ticket.configuration == index for ticket in tickets) for index in range(count)]
        and (state.window is None) == (terms.renew_s is None)
        and (state.window is None or len(state.window.usual) == len(state.window.seen) == SLOTS)
        and bool((np.array(budget.remaining) <= np.multiply(terms.budget, 1 + 1e-9)).all())
    )


def read_saved(path: Path) -> Saved:
    document = read_json(path, lines=False)
    is_first = isinstance(document.data, dict) and document.data.get("format_version") == 1
    saved = validate(_Version1, document).migrated() if is_first else validate(Saved, document)
    try:
        np.random.default_rng(0).bit_generator.state = saved.random
        fits = _fits_together(saved)
    except (KeyError, TypeError, ValueError, OverflowError):
        fits = False
    if not fits:
        raise InputError("this saved gate is damaged: its parts do not fit together.", where=str(path))
    return saved
