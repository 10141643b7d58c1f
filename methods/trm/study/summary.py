"""The `trm` study's answer and tables."""

from collections.abc import Sequence

import pandas as pd

from hwbed.core.claims import Claim, mean_of
from hwbed.core.display.headlines import Finding, first_finding
from hwbed.core.study import Basis, Chart, Outcome, Summary
from hwbed.methods.shared.experiment.outcomes import labelled_tables
from hwbed.methods.trm.bounds import NAMES
from hwbed.methods.trm.study.cells import ON_POLICY
from hwbed.methods.trm.study.claims import of_bounds, of_mismatch, of_training
from hwbed.methods.trm.study.settings import Trm

_ASSUMPTIONS = (
    "A quantized rollout model is emulated: its linear layers' weights are rounded, and its activations, "
    "embeddings and head are not. A real engine's kernels add a mismatch of their own.",
    "Sampling is at temperature 1, without top-p or dropout.",
    "The bounds on a real model take δ and D_seq from the sample. The true δ is at least as large.",
    "Success is the share of the trainer's sampled responses to held-out problems that are right. Late "
    "success is its mean over the evaluations of a run's second half.",
    "A batch with no accepted response makes no update. The limits `wide` and `ours` are not the paper's.",
)
_BASES: dict[str, Basis] = {"bounds": "measured", "mismatch": "emulated"}
_SHOWN = ("format", "length", "mean_tokens", "mean_kl", "median_max_kl", "max_kl")
_FINDINGS = (
    Finding("trust region masking", "train", "a model better than PPO clipping", "beats PPO clipping"),
    Finding("trust region masking", "train", "a model better than the other losses", " beats "),
    Finding("the paper's error bound", "say", "something useful about this model", "is not vacuous"),
)


def bounds_table(pairs: pd.DataFrame) -> pd.DataFrame:
    errors = pairs["worst_error"]
    return pd.DataFrame(
        {
            "bound": title,
            "pairs": len(pairs),
            "violations": int((~(errors <= pairs[name])).sum()),
            "closest_share": (errors / pairs[name]).max(),
        }
        for name, title in NAMES.items()
    )


def runs_table(steps: pd.DataFrame, total: int) -> pd.DataFrame:
    """Return a row for each run of `total` steps. Late success is the mean over its second half."""
    is_late = steps["step"] > total / 2
    halves = steps.assign(late=steps["success"].where(is_late), early=steps["success"].where(~is_late))
    runs = halves.groupby(["repeat", "rollouts", "arm"], sort=False).agg(
        first_success=("success", "first"),
        early_success=("early", "max"),
        late_success=("late", "mean"),
        last_success=("success", "last"),
        acceptance=("acceptance", "mean"),
        log_perplexity_gap=("log_perplexity_gap", "mean"),
    )
    return runs.assign(fall=runs.pop("early_success") - runs["last_success"]).reset_index()


def _arms(runs: pd.DataFrame) -> pd.DataFrame:
    groups = runs.drop(columns=["repeat", "fall"]).groupby(["rollouts", "arm"], sort=False)
    arms = groups.mean()
    arms.insert(0, "seeds", groups.size())
    arms[["late_low", "late_high"]] = [mean_of(own["late_success"])[1:3] for _, own in groups]
    return arms.reset_index()


def _of_mismatch(longest: pd.DataFrame, settings: Trm) -> str:
    formats = "; ".join(
        f"{row['format']} {row['mean_kl']:.2g}, {row['accepted_max']:.0%} and {row['accepted_wide']:.0%}"
        for row in longest.to_dict("records")
    )
    return (
        f"On {settings.model.name}'s responses of up to {settings.mismatch.new_tokens:,} tokens, "
        "the mean token KL, and the shares that the paper's TRM-Max and our default accept, are: "
        f"{formats} (emulated)."
    )


def _of_training(arms: pd.DataFrame, settings: Trm) -> str:
    masked = {arm.name for arm in settings.training.arms if arm.loss == "trm"}
    text = f"Success starts at {arms['first_success'].iloc[0]:.0%}."
    for name, own in arms.groupby("rollouts", sort=False):
        ends = []
        for row in own.to_dict("records"):
            accepted = f" ({row['acceptance']:.0%} accepted)" if row["arm"] in masked else ""
            arm = "" if name == ON_POLICY else f"{row['arm']} "
            ends.append(f"{arm}{row['late_success']:.0%}{accepted}")
        text += f" Late success with {name} rollouts: {', '.join(ends)}."
    return text


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.trm.study import figures

    settings: Trm = outcomes[0].settings
    sentences: list[str] = []
    claims: list[Claim] = []
    charts: list[Chart] = []
    tables: dict[str, pd.DataFrame] = {}
    found = labelled_tables(outcomes)
    if (steps := found.get("steps")) is not None:
        runs = runs_table(steps, settings.training.steps)
        tables["arms"] = _arms(runs)
        sentences.append(_of_training(tables["arms"], settings))
        claims += of_training(runs, settings.training)
        charts.append(figures.training(steps, settings.training))
        if len({each.sync_every for each in settings.training.rollouts}) > 1:
            charts.append(figures.staleness(tables["arms"], settings.training))
    if (lengths := found.get("lengths")) is not None:
        longest = lengths[lengths["length"] == settings.mismatch.new_tokens]
        shares = lengths.filter(regex="^(accepted|sampled)_").columns
        tables["mismatch"] = longest[[*_SHOWN, *shares, *NAMES]].reset_index(drop=True)
        sentences.append(_of_mismatch(longest, settings))
        claims += of_mismatch(longest, found["responses"])
        charts.append(figures.mismatch(lengths, settings.mismatch.our_max_kl))
    if (pairs := found.get("pairs")) is not None:
        tables["bounds"] = bounds_table(pairs)
        count = tables["bounds"]["violations"].sum()
        sentences.append(f"The three bounds have {count:,} violations on {len(pairs):,} enumerated pairs.")
        charts.append(figures.bounds(pairs))
        claims[:0] = of_bounds(tables["bounds"])
    bases = {name: basis for name, basis in _BASES.items() if name in tables}
    headline = first_finding(claims, _FINDINGS)
    if pairs is not None and not headline:  # If a bound is violated, a check fails, and the front says so.
        headline = "The paper's error bounds hold on every small example tried."
    return Summary(
        " ".join(sentences), claims, charts, tables, assumptions=_ASSUMPTIONS, bases=bases, headline=headline
    )
