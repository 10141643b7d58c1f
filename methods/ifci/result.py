"""What a discovery gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hwbed.core.errors import require_choice
from hwbed.methods.ifci.enumeration import Status
from hwbed.methods.ifci.pag import CIRCLE, HEAD, TAIL, Marks
from hwbed.methods.ifci.stages import STAGE_COLOURS, STAGES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_IN_DOUBT = "No graph fits all the tests, so these marks are in doubt"
_LEFT, _RIGHT = {CIRCLE: "o", HEAD: "<", TAIL: "-"}, {CIRCLE: "o", HEAD: ">", TAIL: "-"}
_DOT_MARKS = {CIRCLE: "odot", HEAD: "normal", TAIL: "none"}


def _quoted(name: str) -> str:
    for character, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("\r", "\\r")):
        name = name.replace(character, escaped)
    return f'"{name}"'


@dataclass(frozen=True, kw_only=True, eq=False)
class Discovery:
    """A partial ancestral graph after each stage: "ifci", "local" and "enumeration".

    A tail at A on an edge to B says that A is an ancestor of B, an arrowhead that it is not, and a circle
    that this is unknown. A stage only fills circles. `print` it to read the last graph and the warnings.
    """

    variables: tuple[str, ...]
    targets: tuple[tuple[str, ...], ...]
    """The environments' distinct sets of targets."""
    marks: Mapping[str, Marks] = field(repr=False)
    """By stage, as in pcalg: [a, b] is the mark at b. 0 is no edge, 1 a circle, 2 an arrowhead, 3 a tail."""
    status: Status
    """How the enumeration ended. If it is "capped" or "empty", the last graph is the local rules' graph."""
    members: int
    """How many I-MAGs fit. At the cap, how many had been found."""
    tests_ran_out: bool
    """`max_tests` cut the search for separating sets short, so some edges may be spurious."""
    shifts: Mapping[tuple[str, ...], tuple[str, ...]] = field(repr=False)
    """By the targets in which two environments differ, the other variables that change given any set."""
    warnings: tuple[str, ...]

    def _ends(self, stage: str = "enumeration") -> list[tuple[int, int]]:
        """Return each edge once, with a lone arrowhead on the right."""
        require_choice("stage", stage, STAGES)
        marks = self.marks[stage]
        pairs = np.argwhere(np.triu(marks)).tolist()
        return [(b, a) if marks[b, a] == HEAD != marks[a, b] else (a, b) for a, b in pairs]

    def _edge(self, a: int, b: int, stage: str = "enumeration") -> tuple[str, str, str]:
        marks = self.marks[stage]
        return self.variables[a], f"{_LEFT[marks[b, a]]}-{_RIGHT[marks[a, b]]}", self.variables[b]

    def _stage_of(self, a: int, b: int) -> str:
        """Return the stage that gave the edge its last mark at b."""
        return next(stage for stage in STAGES if self.marks[stage][a, b] == self.marks["enumeration"][a, b])

    def edges(self, *, stage: str = "enumeration") -> pd.DataFrame:
        """Return a row for each edge: `left`, `edge` (-->, <->, o-> or o-o) and `right`."""
        rows = [self._edge(a, b, stage) for a, b in self._ends(stage)]
        return pd.DataFrame(rows, columns=["left", "edge", "right"])

    def compelled(self) -> pd.DataFrame:
        """Return a row for each mark that I-FCI left as a circle: its `stage`, `edge`, `mark` and `at`."""
        rows = []
        for stage, ends in product(("local", "enumeration"), self._ends()):
            for a, b in (ends[::-1], ends):
                if self._stage_of(a, b) == stage:
                    mark = "arrowhead" if self.marks[stage][a, b] == HEAD else "tail"
                    rows.append((stage, " ".join(self._edge(*ends)), mark, self.variables[b]))
        return pd.DataFrame(rows, columns=["stage", "edge", "mark", "at"])

    def to_dot(self) -> str:
        """Return the last graph for Graphviz. Targets are shaded, and newly compelled halves are coloured."""
        targeted = {name for each in self.targets for name in each}
        lines = [_quoted(name) + (" [style=filled]" if name in targeted else "") for name in self.variables]
        for a, b in self._ends():
            left, right = (_DOT_MARKS[self.marks["enumeration"][end]] for end in ((b, a), (a, b)))
            style = f"dir=both, arrowtail={left}, arrowhead={right}"
            if (stages := (self._stage_of(b, a), self._stage_of(a, b))) != ("ifci", "ifci"):
                style += f', color="{STAGE_COLOURS[stages[0]]};0.5:{STAGE_COLOURS[stages[1]]}", penwidth=2.5'
            lines.append(f"{_quoted(self.variables[a])} -> {_quoted(self.variables[b])} [{style}]")
        if self.status == "empty":
            lines.append(f"label={_quoted(_IN_DOUBT)}")
        return "digraph {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"

    def draw(self, *, axes: "Axes | None" = None) -> "Figure":
        """Draw the last graph with its newly compelled marks highlighted, on `axes` or a new figure."""
        from hwbed.methods.ifci.drawing import End, draw

        marks = self.marks["enumeration"]
        ends = [End(a, b, marks[a, b], self._stage_of(a, b)) for a, b in np.argwhere(marks).tolist()]
        figure = draw(self.variables, {name for each in self.targets for name in each}, ends, axes)
        if self.status == "empty":
            (axes or figure.axes[0]).set_title(_IN_DOUBT)
        return figure

    def __str__(self) -> str:
        new = self.compelled()
        lines = []
        for ends in self._ends():
            edge = " ".join(self._edge(*ends))
            rows = new[new["edge"] == edge].to_dict("records")
            notes = "; ".join(f"{row['mark']} at {row['at']} by the {STAGES[row['stage']]}" for row in rows)
            lines.append(f"{edge}   ({notes})" if notes else edge)
        return "\n".join([*(lines or ["No edges."]), *self.warnings])
