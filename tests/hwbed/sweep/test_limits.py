"""Every limit that a settings model states is enforced, and a run that cannot fit in memory never starts."""

import importlib
import math
import operator
from pathlib import Path
from typing import Annotated, get_args, get_origin

import pytest
from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

import hwbed
from hwbed import InputError, catalog
from hwbed.core.settings import Settings
from hwbed.sweep import expand
from hwbed.sweep.read import read

RULES = {"le": operator.le, "lt": operator.lt, "ge": operator.ge, "gt": operator.gt}
SERVING = {"study": "serving", "gpu": "l40s", "model": "qwen3-8b"}
TRAFFIC = {"input_tokens": 8, "output_tokens": 8, "rate": 50}


def models(base=Settings):
    for model in base.__subclasses__():
        yield model
        yield from models(model)


def bounds(metadata):
    for item in metadata:
        if isinstance(item, FieldInfo):
            yield from bounds(item.metadata)
        else:
            yield from ((rule, getattr(item, rule)) for rule in RULES if hasattr(item, rule))


def limited_types(annotation):
    """Yield each part of a type that states a bound, with all the bounds stated on it or just inside."""
    if get_origin(annotation) is Annotated:
        inner, *metadata = get_args(annotation)
        if stated := list(bounds(metadata)):
            optional = (get_args(each)[1:] for each in get_args(inner) if get_origin(each) is Annotated)
            yield annotation, stated + [bound for each in optional for bound in bounds(each)]
        yield from limited_types(inner)
    else:
        for argument in get_args(annotation):
            yield from limited_types(argument)


def test_every_stated_bound_refuses_the_next_value():
    for name in catalog.studies():
        catalog.load_study(name)
    for name in ("methods.kernels.description", "methods.admission.state", "methods.fatigue.index"):
        importlib.import_module(f"hwbed.{name}")
    tried, accepted = 0, []
    for model in set(models()):
        for name, field in model.model_fields.items():
            for annotation, stated in limited_types(Annotated[field.annotation, *field.metadata, None]):
                adapter = TypeAdapter(annotation)
                for rule, bound in stated:
                    away = math.inf if rule.startswith("l") else -math.inf
                    near = (bound, math.nextafter(bound, away), int(bound + math.copysign(1, away)))
                    for value in (each for each in near if not RULES[rule](each, bound)):
                        tried += 1
                        try:
                            adapter.validate_python(value)
                        except ValidationError:
                            continue
                        accepted.append(f"{model.__name__}.{name} = {value}")
    assert not accepted and tried > 1000


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"repeats": 10_001}, "repeats: must be less than or equal to 10000"),
        ({"workload": TRAFFIC | {"requests": 100_000_001}}, "requests: must be less than or equal"),
        ({"replicas": 10**6}, "replicas: must be less than or equal"),
        ({"engine": {"max_num_seqs": 2 * 10**9 + 1}}, "max_num_seqs: must be"),
        (
            {"sweep": {"workload.rate": [*range(1, 401)], "replicas": [*range(1, 401)]}},
            "the limit is 100,000",
        ),
        ({"sweep": {"workload.rate": [*range(1, 202)]}, "repeats": 5000}, "the limit is 1,000,000"),
    ],
)
def test_the_documented_sizes(keys, message):
    with pytest.raises(InputError, match=message):
        expand.expand(read(SERVING | {"workload": TRAFFIC | {"requests": 5}} | keys, {}))


@pytest.fixture
def eight_gb(monkeypatch):
    monkeypatch.setattr(expand, "machine_bytes", lambda: 8 * 10**9)


@pytest.mark.usefixtures("eight_gb")
@pytest.mark.parametrize(
    ("requests", "keys", "message"),
    [
        (
            10**8,
            {},
            r"workload\.requests: a cell would need at least 9\.0 GB of memory, and this machine has 8",
        ),
        (3 * 10**7, {"save": ["requests"]}, "save: a cell would need"),
        (10**6, {"save": ["requests"], "repeats": 100}, "the results would need"),
        (10, {"repeats": 10_000, "sweep": {"workload.rate": [*range(1, 100)]}}, "sweep: the results would"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_before_it_writes(requests, keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        hwbed.run(SERVING | {"workload": TRAFFIC | {"requests": requests}} | keys, out=tmp_path / "out")
    assert not Path(tmp_path, "out").exists()


@pytest.mark.usefixtures("eight_gb")
def test_large_cells_take_turns_and_a_cluster_may_have_more_memory():
    def laid_out(requests, **options):
        return expand.expand(read(SERVING | {"workload": TRAFFIC | {"requests": requests}}, {}), **options)

    assert [laid_out(requests).room_for_cells for requests in (6 * 10**7, 2 * 10**7)] == [1, 2]
    assert len(laid_out(10**8, is_local=False).planned) == 1
