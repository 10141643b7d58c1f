"""The settings of the `pvi` study."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.io.code_setting import CodeSetting
from hwbed.core.memory import Need
from hwbed.core.settings import Because, Count, Distinct, Positive, Settings, Sources, one_of
from hwbed.methods.pvi.plan import AUTO, DRAWS, FAMILIES, REGULARISERS, SCORES
from hwbed.methods.shared.datasets import Column, DataSetting
from hwbed.methods.shared.experiment.settings import Workload

EXPERIMENTS = ("gaussian", "control", "bias", "golf", "slopes", "simulator")
PARTS = (*EXPERIMENTS, "regressions")
SETS = ("varying-slope", "correct", "heavy-tails", "uneven-noise", "varying-logit", "counts", "diabetes")
SLOPE_SDS = {"varying-slope": 1, "slope-sd-0.5": 0.5, "correct": 0}
"""The linear regressions that differ only in how much one slope varies between rows."""
_USUAL_PARTS = ("regressions", "gaussian")
LEAST_ROWS = 50
Rows = Annotated[Count, Field(ge=LEAST_ROWS)]
Sizes = Annotated[Distinct[Annotated[Count, Field(ge=10)]], Field(min_length=2)]
_PART_OF_A_TABLE = 0.6  # The least share of a table's rows that is trained on


class Budget(Settings):
    """What each fit gets. PVI and ordinary VI get the same."""

    steps: Count = 200
    """Adam's steps."""
    batch_size: Count = 256
    """Rows in a step."""
    learning_rate: Positive = 0.1
    """Adam's learning rate, for the first third of the steps. It then falls to 0."""

    def _needs(self, key: str, rows: int, draws: int, columns: int = 1) -> Iterator[Need]:
        """The rows are held as an array and a tensor. A step holds each draw's score of each row in its
        batch, and the gradient. All are float64.
        """
        yield Need((key,), 2 * 8 * rows * columns)
        batch = min(self.batch_size, rows)
        yield Need(("draws" if draws > batch else "batch_size",), 2 * 8 * draws * batch)


class Fitting(Budget):
    draws: Annotated[Count, Field(ge=19)] = 100
    """Draws of the parameters in a step."""


class Gaussian(Fitting):
    """Fits y ~ N(mean, 1) to data that are wider, by each score and by ordinary VI."""

    steps: Count = 400
    """Adam's steps."""
    rows: Rows = 2000
    """Observations. As many again are held out."""
    sd: Annotated[float, Field(gt=1, le=100)] = 2
    """The data's standard deviation."""

    def memory(self) -> Iterator[Need]:
        return self._needs("rows", self.rows, self.draws)


class Control(Fitting):
    """Fits the same model to data that it is right for."""

    steps: Count = 150
    """Adam's steps."""
    sizes: Sizes = (20, 200, 2000)
    """Numbers of observations."""
    data_sets: Count = 3
    """Data sets of each size. Their variances are a stratified sample, at the same quantiles in each size."""

    def memory(self) -> Iterator[Need]:
        return self._needs("sizes", max(self.sizes), self.draws)


class Bias(Budget):
    """Fits the too narrow Gaussian by the log score, with few draws, to data of sd 2."""

    steps: Count = 400
    """Adam's steps."""
    rows: Rows = 2000
    """Observations."""
    draws: Distinct[Count] = (1, 2, 5, 10, 100)
    """Numbers of draws in a step. Each gets a fit."""

    def memory(self) -> Iterator[Need]:
        return self._needs("rows", self.rows, max(self.draws))


class Golf(Fitting):
    """Fits logistic and geometric models to putts from 19 distances. It runs in the first repeat."""

    folds: Annotated[Count, Field(ge=2, le=19)] = 4
    """Cross-validation folds, which take the distances in turn. With 19, one is left out at a time."""

    def memory(self) -> Iterator[Need]:
        return self._needs("folds", 19, self.draws)


class Slopes(Fitting):
    """Fits a linear regression whose first slope differs between groups, and tries the diagnosis."""

    steps: Count = 150
    """Adam's steps."""
    spread: Positive = 0.7
    """The first slope's sd. The features' and the noise's are 1."""
    sizes: Sizes = (250, 4000)
    """Numbers of rows at which to compare the spreads."""
    rows: Rows = 1000
    """Rows in each data set for the diagnosis. As many again are held out."""
    controls: Count = 4
    """Data sets in which nothing varies, to count false alarms."""
    trials: Count = 2
    """Data sets in which the slope varies, to count detections."""

    def memory(self) -> Iterator[Need]:
        yield from self._needs("sizes", max(self.sizes), self.draws, columns=4)
        yield from self._needs("rows", self.rows, self.draws, columns=4)


class Simulator(Fitting):
    """Recovers the two-peaked population of a hinge's angles from noisy images, with no likelihood."""

    batch_size: Count = 128
    """Rows in a step."""
    rows: Rows = 2000
    """Images. As many again are held out."""

    def memory(self) -> Iterator[Need]:
        return self._needs("rows", self.rows, self.draws, columns=12)


class Regressions(Budget):
    """Gives `pvi.fit`, as it is by default, 80% of the rows, and tests on 20%. Repeats rotate the fifths.

    `regularisers` or `weights` selects the paper's protocol: train on 60%, and choose among them on 20%.
    """

    draws: Annotated[Count, Field(ge=19)] | None = None
    """Draws of the parameters in a step. By default 100, and more if the log score needs them."""
    family: Annotated[str, one_of("family", AUTO, *FAMILIES)] = AUTO
    """diagonal, full-rank or flow. auto is diagonal, or full-rank with fewer than ten rows a parameter."""
    scores: Distinct[Annotated[str, one_of("score", *SCORES)]] | None = None
    """Of log, crps, interval and quadratic. By default, all that the model can give. The first diagnoses."""
    regularisers: Distinct[Annotated[str, one_of("regulariser", *REGULARISERS)]] | None = None
    """Of prior and posterior. With `weights` alone, both. No regulariser is then tried too."""
    weights: Distinct[Positive] | None = None
    """Tried with each regulariser (0.1 and 1 if only those are given). For crps and interval they are
    multiplied by the outcome's sd."""
    sets: Distinct[Annotated[str, one_of("set", *(dict.fromkeys(SETS) | SLOPE_SDS))]] = SETS
    """What to fit when there is no `data`. All are generated but scikit-learn's diabetes. The first has the
    headline. With no `parts`, the default is varying-slope, slope-sd-0.5 and correct, by the log score."""
    rows: Rows = 5000
    """Rows in each generated set."""

    @property
    def uses_paper_protocol(self) -> bool:
        return self.regularisers is not None or self.weights is not None


class Pvi(Workload):
    """Predictive variational inference against ordinary VI, on your table or on the shipped experiments."""

    data: DataSetting | None = None
    """Your table, with a row for each independent observation."""
    target: Distinct[Column] | None = None
    """Its column to predict. A `model` may take a list, as a vector."""
    features: tuple[Column, ...] | None = None
    """Its columns to predict from. By default, all the others. Text becomes a 0/1 column a level."""
    likelihood: Annotated[str, one_of("likelihood", "normal", "bernoulli", "poisson")] | None = None
    """The built-in regression's likelihood. By default, bernoulli for a target of two values, else normal."""
    model: CodeSetting | None = None
    """A pvi.Model in place of that regression, as mine.py:model. Its x is a dict of the features' columns."""
    parts: Distinct[Annotated[str, one_of("part", *PARTS)]] = _USUAL_PARTS
    """What to run. Each has its settings under its name, and setting one adds it to the default. With `data`,
    by default only regressions."""
    gaussian: Gaussian = Gaussian()
    """The misspecified Gaussian."""
    control: Control = Control()
    """The well-specified Gaussian."""
    bias: Bias = Bias()
    """The bias of few draws."""
    golf: Golf = Golf()
    """The golf putts."""
    slopes: Slopes = Slopes()
    """The varying slope."""
    simulator: Simulator = Simulator()
    """The example with no likelihood."""
    regressions: Regressions = Regressions()
    """Your `data`, or else generated regressions."""

    @classmethod
    def completed(cls, data: dict[str, Any], sources: Sources) -> dict[str, Any]:
        listed = {key: [data[key]] for key in ("target", "features") if isinstance(data.get(key), str)}
        if "parts" in data or "data" in data:
            return {"parts": ["regressions"]} | data | listed
        usual: dict[str, Any] = {"parts": [name for name in PARTS if name in (*_USUAL_PARTS, *data)]}
        if isinstance(given := data.get("regressions", {}), dict):
            usual["regressions"] = {"sets": list(SLOPE_SDS), "scores": ["log"]} | given
        return data | listed | usual

    @model_validator(mode="after")
    def _has_a_target(self) -> Self:
        if self.data is not None and self.target is None:
            columns = ", ".join(self.data.columns[:20])
            raise InputError(f"set `target` to the column to predict, such as: {columns}.", key=("data",))
        return self

    def memory(self) -> Iterator[Need]:
        yield from super().memory()
        plan = self.regressions
        rows = int(_PART_OF_A_TABLE * (plan.rows if self.data is None else len(self.data)))
        for need in plan._needs("rows", rows, plan.draws or DRAWS, columns=4 if self.data is None else 1):
            yield need._replace(key=("regressions", *need.key))

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        for part in PARTS:
            if part not in self.parts:
                yield (part,), Because("it is not in `parts`", f"add {part} to `parts`")
        if "regressions" not in self.parts:
            yield ("data",), Because("regressions is not in `parts`", "add regressions to `parts`")
        for name in ("target", "features", "likelihood", "model") if self.data is None else ():
            yield (name,), Because("there is no `data`", "set `data` to your table")
        for name in () if self.data is None else ("sets", "rows"):
            yield ("regressions", name), Because("`data` replaces the shipped sets", "remove `data`")
        if self.regressions.sets == ("diabetes",):
            yield (
                ("regressions", "rows"),
                Because("no set is generated", "add a generated one to regressions.sets"),
            )
        if self.model is not None:
            yield ("likelihood",), Because("`model` replaces the built-in regression", "remove `model`")
