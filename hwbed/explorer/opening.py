"""What the page opens on: the command line's scenario or an example, and the shipped names to choose from."""

from dataclasses import dataclass
from typing import Any

from hwbed import catalog
from hwbed.core.errors import InputError, Key
from hwbed.core.hardware.gpu import shipped_gpus
from hwbed.core.io.documents import read_yaml
from hwbed.core.models.catalog import shipped_models
from hwbed.core.scenario import as_written
from hwbed.core.settings import Sources
from hwbed.explorer.allowed import PLAN, SETUP, Kind, Rewriter, Rule
from hwbed.explorer.files import MOST_UPLOAD_BYTES
from hwbed.explorer.gate import Gate, is_shipped
from hwbed.explorer.job import MOST_PINS, MOST_REQUESTS
from hwbed.explorer.jobs.plan import SEARCHED
from hwbed.explorer.setups import Setup, changed, only, value_at, without
from hwbed.serving.plan.settings import Search
from hwbed.serving.simulate.settings import Serving
from hwbed.sim.stacks.stack import ENGINES, load_stack, releases
from hwbed.sweep.expand import expand
from hwbed.sweep.read import read

_STUDIES = ("serving", "compare", "plan")
_NOT_EDITED = ("format_version", "study", "sweep", "save", "backend")
"""None of these changes a figure of one set-up."""


@dataclass(frozen=True)
class _Granter:
    """Lets the page use whatever the command line's scenario names."""

    gate: Gate
    sources: Sources

    def for_page(self, rule: Rule, value: Any) -> Any:
        return Rewriter(self._listed, self._unlisted).rewrite(rule, value)

    def _listed(self, kind: Kind, value: Any, key: Key) -> Any:
        if kind in (Kind.NUMBER, Kind.TEXT):
            return value
        if is_shipped(kind, name := str(value)):
            return name.lower()
        if kind is Kind.SCHEDULER:
            file, _, function = name.rpartition(":")
            path = self.sources.path(file).absolute()
            self.gate.schedulers[f"{path.name}:{function}"] = f"{path}:{function}"
            return f"{path.name}:{function}"
        path = self.sources.path(name)
        return self.gate.files.give(path.absolute()) if path.exists() else name

    def _unlisted(self, value: Any, key: Key) -> Any:
        if isinstance(value, str) and self.sources.path(value) in (
            *self.sources.files,
            *self.sources.folders,
        ):
            value = str(self.sources.path(value).absolute())
        self.gate.settings.append((key[-1], value))
        return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return value


def _state(source: str, gate: Gate) -> tuple[dict[str, Any], list[str]]:
    """Return the page's state for a scenario, and what the page leaves out of it."""
    scenario = read(source, {})
    study = scenario.common.study
    if study not in _STUDIES:
        problem = f"the page opens a scenario of the serving, compare or plan study, and this is of {study}."
        raise InputError(problem, where=scenario.document.place(("study",)))
    points = expand(scenario).points
    data = only(scenario.document.data, "seed", "repeats") | points[0].document.data
    data, granter = as_written(data, scenario.study.settings), _Granter(gate, scenario.sources)
    keys = [name for name in ("seed", "repeats", *Serving.model_fields) if name not in _NOT_EDITED]
    setup: Setup = _without_nulls(granter.for_page(SETUP, only(data, *keys)))
    state: dict[str, Any] = {"setup": setup}
    notes = [f"The page shows the first of {source}'s {len(points):,} swept settings."] if points[1:] else []
    if study == "plan":
        fixed = {name: [value] for name, value in only(setup.get("engine", {}), *SEARCHED).items()}
        plan = _without_nulls(granter.for_page(PLAN, only(data, *PLAN.rules)))
        state["plan"] = changed(plan, {"search": fixed}) if fixed else plan
        state |= {"setup": {"gpu": plan["gpus"][0]["gpu"], **without(setup, "router")}, "tab": "plan"}
    if study == "compare":
        axis, options = data["axis"], list(data["options"].items())
        start = setup
        if not axis["key"].startswith("gpu.") and value_at(setup, axis["key"]) is None:
            first: Any = min(axis["values"])
            notes.append(f"Outside the sweep, `{axis['key']}` is {first:,}, the least of its values.")
            for step in reversed(axis["key"].split(".")):
                first = {step: first}
            start = granter.for_page(SETUP, changed(setup, first))
        state["pins"] = [
            {"name": name, "setup": granter.for_page(SETUP, changed(start, changes or {}))}
            for name, changes in options[:MOST_PINS]
        ]
        sweep = {"key": axis["key"], "values": axis["values"], "rivals": "pins", **only(data, "metric")}
        state |= {"setup": state["pins"][0]["setup"], "sweep": sweep, "tab": "sweep"}
        if options[MOST_PINS:]:
            notes.append(f"The page pins the first {MOST_PINS} of {source}'s {len(options)} options.")
    return state, notes


def _stacks() -> list[tuple[str, str]]:
    newest = [(engine, load_stack(engine).title) for engine in ENGINES]
    older = [f"{engine}-{entry['version']}" for engine in ENGINES for entry in releases(engine)[-2::-1]]
    return [*newest, *((name, load_stack(name).title) for name in older)]


def opening(source: str | None, gate: Gate) -> dict[str, Any]:
    """Return what the page needs to start. The gate then admits the files and code that `source` names."""
    example = read_yaml(catalog.shipped_scenarios()["capacity-plan"]).data
    state, notes = _state(source or str(catalog.shipped_scenarios()["serving"]), gate)
    if source is None:
        state["setup"] = without(state["setup"], "seed") | only(example, "targets")
    plan = state.pop("plan", None) or _Granter(gate, Sources()).for_page(
        PLAN, only(example, "gpus", "currency")
    )
    prices = {
        offer["gpu"].get("name") or offer["gpu"]["base"]: without(offer, "gpu") for offer in plan["gpus"]
    }
    return {
        "state": state
        | {"plan": plan | {"gpus": [offer["gpu"] for offer in plan["gpus"]]}, "prices": prices},
        "notes": notes,
        "models": shipped_models(),
        "gpus": list(shipped_gpus()),
        "stacks": _stacks(),
        "schedulers": list(gate.schedulers),
        "searched": SEARCHED,
        "search": Search().model_dump(exclude={"scheduler"}),
        "limits": {"pins": MOST_PINS, "requests": MOST_REQUESTS, "upload_bytes": MOST_UPLOAD_BYTES},
    }
