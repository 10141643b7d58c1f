"""The settings of the `ifci` study."""

from collections.abc import Iterator
from math import comb
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from hwbed.core.errors import InputError, Key, about, require_choice
from hwbed.core.memory import Need
from hwbed.core.settings import (
    Because,
    Count,
    Distinct,
    FileSetting,
    NonNegative,
    OpenShare,
    Settings,
    Whole,
    one_of,
)
from hwbed.methods.ifci.design import Design
from hwbed.methods.ifci.discovery import MAX_CANDIDATES, MAX_TESTS
from hwbed.methods.ifci.graphs import Admg
from hwbed.methods.ifci.study.classes import NAMES
from hwbed.methods.shared.datasets import Column, DataSetting


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


def _listed(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str | int | float) else value


Name = Annotated[str, BeforeValidator(_text)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_listed)]
Columns = Annotated[tuple[Annotated[Column, BeforeValidator(_text)], ...], BeforeValidator(_listed)]
Environments = Annotated[tuple[Names, ...], Field(min_length=1)]
Chance = Annotated[NonNegative, Field(le=1)]
_OF_DATA = ("keep_wild_rows", "environment", "targets", "leave_out", "variables", "known_graph")


class Exhaustive(Settings):
    """Runs the method on every equivalence class of ADMGs, and compares it with the class itself."""

    nodes: Annotated[Count, Field(ge=2, le=len(NAMES))]
    """The number of nodes, which are named A, B, C and D."""
    targets: Environments
    """Each environment's targets. The observational one has []."""

    @model_validator(mode="after")
    def _targets_exist(self) -> Self:
        with about("targets"):
            for name in (name for each in self.targets for name in each):
                require_choice("node", name, list(NAMES[: self.nodes]))
        return self

    @property
    def environments(self) -> str:
        distinct = {"".join(sorted(set(each))) for each in self.targets}
        return ", ".join(each or "∅" for each in sorted(distinct))

    @property
    def name(self) -> str:
        return f"{self.nodes} nodes and the environments {self.environments}"


class Trials(Settings):
    """Each repeat draws a graph, targets and linear-Gaussian data for each bidirected density."""

    nodes: Annotated[Count, Field(ge=2, le=50)] = 5
    """Observed variables."""
    directed: Chance = 0.5
    """The chance that a pair has a directed edge."""
    bidirected: Distinct[Chance] = (0.5, 0.8)
    """The chance that a pair has a hidden common cause."""
    environments: Count = 3
    """The number of environments. The first is observational."""
    most_targets: Count = 2
    """The most targets in one environment."""
    samples: Count = 50_000
    """Rows in each environment. Each trial is also run on a half, a tenth and a hundredth of them."""

    @model_validator(mode="after")
    def _can_be_drawn(self) -> Self:
        most = sum(comb(self.nodes, size) for size in range(min(self.most_targets, self.nodes) + 1))
        if self.environments > most:
            raise InputError(f"there are only {most} distinct sets of targets.", key=("environments",))
        if self.samples < self.nodes + 3:
            raise InputError(f"{self.nodes} nodes need at least {self.nodes + 3}.", key=("samples",))
        return self

    @property
    def sizes(self) -> list[int]:
        """All the rows, the control's half, and the crossover's, as far as the tests can run on them."""
        fewer = (self.samples // parts for parts in (2, 10, 100))
        return [self.samples, *(rows for rows in fewer if rows >= self.nodes + 3)]

    def memory(self) -> Iterator[Need]:
        # Each environment's float64 table, and all of them joined
        yield Need(("samples",), 2 * 8 * self.samples * self.environments * self.nodes)


class Graph(Settings):
    """A graph that you suppose true. The run shows what unlimited data from these environments would find."""

    directed: tuple[Names, ...] = ()
    """Each edge as [cause, effect]."""
    bidirected: tuple[Names, ...] = ()
    """Pairs with a hidden common cause."""
    nodes: Names = ()
    """Needed only for nodes without edges, or to set the order."""
    targets: Environments = ((),)
    """Each environment's targets. The observational one has []."""

    @model_validator(mode="after")
    def _is_an_admg(self) -> Self:
        nodes = self.admg.nodes
        with about("targets"):
            Design.of(nodes, self.targets)
        return self

    @property
    def admg(self) -> Admg:
        return Admg(self.directed, self.bidirected, nodes=self.nodes)


EXAMPLE = Graph(
    directed=(("B", "A"), ("A", "C")),
    bidirected=(("B", "C"), ("A", "D")),
    nodes=tuple("ABCD"),
    targets=((), ("A", "B")),
)
"""Only the enumeration finds B --> A."""
_DESIGNS = ((3, ""), (4, ""), (3, ",AB"), (4, ",A,B"), (4, ",AB"), (4, ",AB,BC"))


class Ifci(Settings):
    """Causal discovery from soft interventions: I-FCI, the local rules and the complete enumeration."""

    parts: Distinct[Annotated[str, one_of("part", "data", "graph", "exhaustive", "trials")]] | None = None
    """What to run. By default, your `data` and `graph`; with neither, an example and the experiments."""
    data: DataSetting | None = None
    """Your table, with a row for each observation."""
    environment: Columns = ()
    """The column that names each row's environment. Or several 0/1 columns: then the name is those that are
    1, joined by +, or none. Leave it out for plain FCI."""
    targets: dict[Name, Columns] = Field(default_factory=dict)
    """By environment, the variables whose mechanisms it changes. Those with equal targets are pooled."""
    leave_out: Names = ()
    """Environments whose rows are not used."""
    variables: Columns = ()
    """By default, every column that is not in `environment`."""
    known_graph: FileSetting | None = None
    """A text file of edges to compare the result with, one a line, as `A -> B` or as Tetrad writes them."""
    keep_wild_rows: bool = False
    """By default a row is left out if one of its values is far enough out to decide the tests."""
    graph: Graph | None = None
    """Runs in the first repeat."""
    exhaustive: Distinct[Exhaustive] = tuple(
        Exhaustive(nodes=nodes, targets=tuple(map(tuple, each.split(",")))) for nodes, each in _DESIGNS
    )
    """Runs in the first repeat."""
    trials: Trials = Trials()
    """Runs in every repeat."""
    alpha: OpenShare = 0.01
    """A test separates a pair when its p-value is above this."""
    max_conditioning: Whole | None = None
    """The most variables that a test on data conditions on. By default, any number."""
    max_tests: Count = MAX_TESTS
    """The search for separating sets stops short of this many tests, with a warning."""
    max_candidates: Count = MAX_CANDIDATES
    """The enumeration stops after this many graphs, with a warning, and leaves the local rules' result."""

    @model_validator(mode="after")
    def _has_its_data(self) -> Self:
        if "data" in self.chosen and self.data is None:
            raise InputError("the part `data` needs a table. Set `data`.", key=("parts",))
        return self

    @property
    def chosen(self) -> tuple[str, ...]:
        own = tuple(name for name in ("data", "graph") if getattr(self, name) is not None)
        return self.parts or own or ("graph", "exhaustive", "trials")

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        users = {name: {name} for name in ("data", "graph", "exhaustive", "trials")}
        users |= {name: {"data"} for name in _OF_DATA}
        users |= {name: {"data", "trials"} for name in ("alpha", "max_conditioning")}
        users |= {name: {"data", "graph", "trials"} for name in ("max_tests", "max_candidates")}
        for name, parts in users.items():
            if not parts & set(self.chosen):
                yield (
                    (name,),
                    Because(
                        f"the parts that run are {', '.join(self.chosen)}",
                        f"add {' or '.join(sorted(parts))} to `parts`",
                    ),
                )
