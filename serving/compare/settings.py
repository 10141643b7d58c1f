"""The settings of the `compare` study."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, PrivateAttr, ValidationError, ValidationInfo, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.io.documents import Document
from hwbed.core.memory import Need
from hwbed.core.settings import Because, Distinct, NonNegative, Settings, Sources, one_of, validate
from hwbed.core.study import Metric
from hwbed.serving.simulate.settings import Serving

METRICS = {
    metric.name: metric
    for metric in (
        Metric("output_throughput", "Output tokens per second", True, "throughput_band"),
        Metric("total_token_throughput", "Total tokens per second", True, "throughput_band"),
        Metric("request_throughput", "Requests per second", True, "throughput_band"),
        Metric("mean_ttft_ms", "Mean TTFT (ms)", False, "mean_ttft_band"),
        Metric("p99_ttft_ms", "p99 TTFT (ms)", False, "p99_ttft_band"),
        Metric("mean_tpot_ms", "Mean TPOT (ms)", False, "mean_tpot_band"),
        Metric("p99_tpot_ms", "p99 TPOT (ms)", False, "p99_tpot_band"),
        Metric("mean_e2el_ms", "Mean end-to-end latency (ms)", False, "mean_e2el_band"),
    )
}


class Axis(Settings):
    """The number along which the winner may change."""

    key: str
    """A setting of the serving study, with dots, such as workload.concurrency."""
    values: Distinct[NonNegative] = Field(min_length=2, max_length=100)
    """Its values. Results are interpolated between them."""


class Variant(NamedTuple):
    """One option at one value of the axis."""

    option: str
    value: float
    settings: Serving


def _leaves(data: Mapping[str, Any], around: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in data.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*around, name))
        else:
            yield (*around, name), value


def _at_first_value(data: Any) -> Any:
    match data:
        case {"axis": {"key": str(key), "values": [first, *_]}} if key.startswith("workload."):
            return Document(data).replacing(tuple(key.split(".")), Document(first)).data
    return data


class Compare(Serving):
    """Run a serving scenario under several options, and find where the best of them changes."""

    options: dict[str, dict[str, Any] | None] = Field(min_length=2, max_length=8)
    """By name, the keys that each option changes, nested as above. Gains are over the first."""
    axis: Axis
    metric: Annotated[str, one_of("metric", *METRICS)] = "output_throughput"
    """What decides: output_, total_token_ or request_throughput, mean_e2el_ms, or a mean or p99 such as
    p99_ttft_ms and mean_tpot_ms."""
    _variants: tuple[Variant, ...] = PrivateAttr(default=())

    @model_validator(mode="wrap")
    @classmethod
    def _with_variants(cls, data: Any, handler: Callable[[Any], Self], info: ValidationInfo) -> Self:
        """An option changes the keys as they were written, so that it may give anything that they can."""
        try:
            made = handler(data)
        except ValidationError:  # The axis may give a key that is required, such as a length.
            made = handler(_at_first_value(data))
        if isinstance(data, dict):
            base = Document({key: value for key, value in data.items() if key in Serving.model_fields})
            made._variants = tuple(made._validated(base, Sources.of(info)))
        return made

    def _validated(self, base: Document, sources: Sources) -> Iterator[Variant]:
        for option in self.options:
            document = base
            with self.blamed(option):
                for key, value in self._changes(option).items():
                    document = document.replacing(key, Document(value))
                for number in sorted(self.axis.values):
                    number = int(number) if number.is_integer() else number
                    changed = document.replacing(self._axis_key, Document(number))
                    yield Variant(option, number, validate(Serving, changed, sources))

    @property
    def variants(self) -> tuple[Variant, ...]:
        return self._variants

    @property
    def _axis_key(self) -> Key:
        return tuple(self.axis.key.split("."))

    def _changes(self, option: str) -> dict[Key, Any]:
        return dict(_leaves(self.options[option] or {}))

    @contextmanager
    def blamed(self, option: str) -> Iterator[None]:
        """Point an error in a variant's settings at the place where the user wrote that key."""
        try:
            yield
        except InputError as error:
            key = tuple(map(str, error.key))
            if error.where:
                raise
            if key and any(given[: len(key)] == key[: len(given)] for given in self._changes(option)):
                raise InputError(error.message, key=("options", option, *error.key)) from error
            if key and self._axis_key[: len(key)] == key:
                raise InputError(f"{'.'.join(key)}: {error.message}", key=("axis",)) from error
            raise InputError(f"in the option '{option}', {error.message}", key=error.key) from error

    def unused(self) -> Iterator[tuple[Key, str]]:
        ignored = {option: self._ignored_by(option) for option in self.options}
        for option, reasons in ignored.items():
            yield from ((("options", option, *key), reason) for key, reason in reasons.items())
            yield (
                ("options", option, *self._axis_key),
                Because("the axis sets it", "add its value to axis.values"),
            )
        yield self._axis_key, Because("the axis sets it", "add its value to axis.values")
        first = next(iter(self.options))
        for key in self._changes(first):
            if all(key in self._changes(option) for option in self.options):
                yield (
                    key,
                    Because("every option sets its own", "take it out of the options that should share it"),
                )
        for key, reason in ignored[first].items():
            if all(key in reasons for reasons in ignored.values()):
                yield key, reason
                if self._axis_key[: len(key)] == key:
                    yield ("axis", "key"), reason

    def _ignored_by(self, option: str) -> dict[Key, str]:
        first, *others = (dict(each.settings.unused()) for each in self.variants if each.option == option)
        return {key: reason for key, reason in first.items() if all(key in other for other in others)}

    def memory(self) -> Iterator[Need]:
        for each in self.variants:
            yield from each.settings.memory()
