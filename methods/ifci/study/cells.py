"""What each kind of cell does."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from hwbed.core.study import Context, Result
from hwbed.methods.ifci.discovery import discover, discover_from_graph
from hwbed.methods.ifci.graphs import Admg
from hwbed.methods.ifci.pag import CIRCLE, Marks
from hwbed.methods.ifci.result import Discovery
from hwbed.methods.ifci.study import scoring
from hwbed.methods.ifci.study.classes import equivalence_classes
from hwbed.methods.ifci.study.settings import EXAMPLE, Exhaustive, Ifci
from hwbed.methods.ifci.study.simulation import ENVIRONMENT, random_admg, random_targets, simulate
from hwbed.methods.shared.experiment.arms import run_arms

_FCI = "observational FCI"
_UNFINISHED = (
    "A trial's oracle met max_tests or max_candidates, so its scores are against an unfinished graph."
)


def _limits(settings: Ifci) -> dict[str, Any]:
    return {"max_tests": settings.max_tests, "max_candidates": settings.max_candidates}


def _discover(settings: Ifci, **arguments: Any) -> Discovery:
    limits = _limits(settings)
    return discover(**arguments, alpha=settings.alpha, max_conditioning=settings.max_conditioning, **limits)


def _metrics(found: Discovery) -> dict[str, Any]:
    return {"status": found.status, "members": found.members, "newly_compelled": len(found.compelled())}


def _found(part: str, found: Discovery, checks: Mapping[str, bool]) -> Result:
    tables = {f"{part}_edges": found.edges(), f"{part}_compelled": found.compelled()}
    return Result(_metrics(found), tables, checks=checks, warnings=found.warnings, details=asdict(found))


def _oracle_checks(found: Discovery, graph: Admg) -> dict[str, bool]:
    """The checks need the whole skeleton, so a search that `max_tests` cut short has none."""
    if found.tests_ran_out:
        return {}
    marks = found.marks["enumeration"]
    is_true = (marks == scoring.true_marks(graph)) | (marks <= CIRCLE)
    return {
        "With an oracle, every mark is true of the graph behind it": bool(is_true.all()),
        "With an oracle, the enumeration is never empty": found.status != "empty",
    }


@dataclass(frozen=True)
class OnData:
    settings: Ifci
    arguments: Mapping[str, Any]
    known: set[tuple[str, str]]

    def run(self, context: Context) -> Result:
        found = _discover(self.settings, keep_wild_rows=self.settings.keep_wild_rows, **self.arguments)
        return _found("data", found, {})


@dataclass(frozen=True)
class OnGraph:
    settings: Ifci

    def run(self, context: Context) -> Result:
        graph = self.settings.graph or EXAMPLE
        found = discover_from_graph(graph.admg, targets=graph.targets, **_limits(self.settings))
        return _found("graph", found, _oracle_checks(found, graph.admg))


@dataclass(frozen=True)
class OnEveryClass:
    design: Exhaustive

    def run(self, context: Context) -> Result:
        classes = equivalence_classes(self.design.nodes, self.design.targets)
        counts: Counter[str] = Counter()
        for done, each in enumerate(classes, start=1):
            found = discover_from_graph(each.example, targets=self.design.targets)
            counts.update(admgs=each.admgs, imags=each.imags, classes=1)
            for stage, marks in found.marks.items():
                counts[f"incomplete_{stage}"] += bool((marks != each.marks).any())
            counts["wrong_marks"] += sum(scoring.wrong_marks(m, each.marks) for m in found.marks.values())
            counts["miscounted"] += found.members != each.imags
            if done % 100 == 0:
                context.progress(done / len(classes))
        return Result({"nodes": self.design.nodes, "environments": self.design.environments, **counts})


@dataclass(frozen=True)
class Trial:
    settings: Ifci
    bidirected: float

    def run(self, context: Context) -> Result:
        """Score each stage, on data and with an oracle, against the oracle's last graph."""
        settings, plan = self.settings, self.settings.trials
        graph = random_admg(context.rng("graph"), plan.nodes, plan.directed, self.bidirected)
        targets = random_targets(context.rng("targets"), graph, plan.environments, plan.most_targets)
        data = simulate(context.rng("data"), graph, targets, plan.samples)
        oracle = discover_from_graph(graph, targets=targets, **_limits(settings))
        plain = settings.model_copy(update={"max_candidates": 1})  # Plain FCI has nothing left to enumerate.
        sizes = {f"on {rows:,} rows": rows for rows in plan.sizes}

        def run(arm: str) -> Discovery:
            if arm == _FCI:
                return _discover(plain, data=data[: plan.samples], variables=graph.nodes)
            first_rows = data[data.index % plan.samples < sizes[arm]]
            return _discover(
                settings, data=first_rows, environment=ENVIRONMENT, targets=dict(enumerate(targets))
            )

        runs = run_arms([*sizes, _FCI], run)
        scored: list[tuple[str, float, str, Marks]] = [
            ("oracle", math.inf, *each) for each in oracle.marks.items()
        ]
        for arm, found in runs.finished.items():
            stages = {"fci": found.marks["ifci"]} if arm == _FCI else found.marks
            scored += [("data", sizes.get(arm, plan.samples), *each) for each in stages.items()]
        truth = oracle.marks["enumeration"]
        scores = pd.DataFrame(
            [
                (*keys, scoring.shd(marks, truth), scoring.endpoint_f1(marks, truth))
                for *keys, marks in scored
            ],
            columns=["tests", "rows", "arm", "shd", "f1"],
        )
        whole = runs.finished.get(next(iter(sizes)))
        warnings = [_UNFINISHED] if oracle.status == "capped" or oracle.tests_ran_out else []
        metrics, checks = _metrics(whole) if whole else {}, _oracle_checks(oracle, graph)
        return runs.reported(Result(metrics, {"scores": scores}, checks=checks, warnings=warnings))
