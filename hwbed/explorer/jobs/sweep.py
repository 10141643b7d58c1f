"""One number swept. Several rivals make a scenario of the `compare` study, and one alone of `serving`."""

from collections.abc import Sequence
from operator import itemgetter

from hwbed.core.display import plotting
from hwbed.core.errors import InputError, require_choice
from hwbed.core.study import Metric, Outcome, metrics_table
from hwbed.explorer.allowed import SETUP
from hwbed.explorer.gate import require_number_key
from hwbed.explorer.job import Answer, Job
from hwbed.explorer.jobs.figures import Figure, means_of
from hwbed.explorer.jobs.overview import setup_in
from hwbed.explorer.jobs.pins import pins_in
from hwbed.explorer.setups import Setup, changes_between, only, open_along, without
from hwbed.methods.shared.serving_notes import failure_sentence
from hwbed.serving.compare import summary
from hwbed.serving.compare.contest import Contest
from hwbed.serving.compare.settings import METRICS

_SCHEDULERS = {"MB": "mb", "EB": "eb", "EB+": "eb+"}
_RIVALS = ("alone", "schedulers", "pins")


def _metric(job: Job) -> Metric:
    require_choice("metric", name := str(job.request.get("metric")), METRICS)
    return METRICS[name]


def _rivals(job: Job) -> dict[str, Setup]:
    require_choice("rivals", kind := str(job.request.get("rivals")), _RIVALS)
    if kind == "alone":
        return {"": setup_in(job)}
    if kind == "schedulers":
        return {label: setup_in(job) | {"scheduler": {"name": name}} for label, name in _SCHEDULERS.items()}
    pins = pins_in(job)
    rivals = {str(pin.get("name")): job.gate.checked(SETUP, pin.get("setup") or {}) for pin in pins}
    if len(rivals) < max(len(pins), 2):
        raise InputError("pin two set-ups or more, each under a name of its own.", key=("rivals",))
    return rivals


def scenario(job: Job) -> Setup:
    key, values = job.request.get("key"), job.request.get("values")
    require_number_key(key)
    if not isinstance(values, list) or len(values) < 2:
        raise InputError("give two values or more.", key=("axis", "values"))
    if words := [each for each in values if type(each) not in (int, float)]:
        problem = f"'{words[0]}' is not a number. Write them apart by commas, with no thousands marks."
        raise InputError(problem, key=("axis", "values"))
    rivals = {name: open_along(setup, str(key)) for name, setup in _rivals(job).items()}
    first = next(iter(rivals.values()))
    if len(rivals) == 1:
        return {"study": "serving", **first, "sweep": {key: values}}
    common = only(first, "seed", "repeats")  # Rivals serve the same requests.
    rivals = {name: without(setup, "seed", "repeats") for name, setup in rivals.items()}
    first = without(first, "seed", "repeats")
    return {
        "study": "compare",
        **common,
        **first,
        "options": {name: changes_between(first, setup) for name, setup in rivals.items()},
        "axis": {"key": key, "values": values},
        "metric": _metric(job).name,
    }


def _lines(outcomes: Sequence[Outcome], key: str, metric: Metric) -> list[Answer]:
    lines: dict[str, list[Answer]] = {}
    axis = key if outcomes[0].swept else "value"  # The compare study labels its cells.
    for means in sorted(means_of(outcomes), key=itemgetter(axis)):
        figure = Figure.banded(means[metric.name], means, metric.band) if means["completed"] else None
        point = {"at": means[axis], "figure": figure, "overloaded": means["overloaded"]}
        lines.setdefault(means.get("option", ""), []).append(point)
    return [{"name": name, "points": points} for name, points in lines.items()]


def answer(job: Job) -> Answer:
    made, metric = scenario(job), _metric(job)
    outcomes = job.run(made)
    rows = metrics_table(outcomes)
    found: Answer = {
        "yaml": job.gate.exported(made),
        "lines": _lines(outcomes, job.request["key"], metric),
        "warnings": [text] if (text := failure_sentence(rows).strip()) else [],
    }
    if made["study"] == "serving" or len((contest := Contest.of(outcomes)).results) < 2:
        return found
    if (rows.groupby("value")["gpus"].nunique() > 1).any():
        found["warnings"].append("The set-ups differ in their number of GPUs, and results are not per GPU.")
    with plotting.style():
        headline = summary.summarize(outcomes).headline
    return found | {
        "headline": headline,
        "verdict": summary.answer(contest),
        "stretches": [stretch._asdict() for stretch in contest.stretches()],
    }
