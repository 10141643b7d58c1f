"""The `eco-moe` study's answer and tables."""

from collections.abc import Sequence

import pandas as pd

from hwbed.core.claims import Claim, mean_of
from hwbed.core.display.headlines import Finding, first_finding
from hwbed.core.study import Outcome, Summary, joined_summaries, metrics_table
from hwbed.methods.eco_moe.study.claims import SLOW_M_S, of_fixed_bodies, of_terrain
from hwbed.methods.shared.experiment.outcomes import by_part, labelled_tables

_WALKS = ["first_m", "first_retried_m", "last_m", "champion_m"]
_GAIT = ["champion_second_half_m", "champion_refined_m", "champion_fell", "champion_dragging"]
_BUDGET = ["episodes", "parameters", "invalid", "unstable"]
_ROUTING = ["gate_entropy", "top_expert_use", "routing_spread", "from_demo", "frozen_use", "expert_m"]
_STANDING = (
    f"Most champions end slower than {SLOW_M_S} m/s, so they may not have learnt to walk. Raise "
    "search.rounds, or give the actuators more damping and a narrower ctrlrange."
)
_ASSUMPTIONS = (
    "Distances are simulated in MuJoCo, unshaped, and from seeds that neither trained nor chose a robot. "
    "first_m and last_m are means over a generation's new designs, after that generation's training. "
    "first_retried_m is the first generation under the final controller. Only peak_fitness_m is from "
    "training episodes, in which a fall forfeits its distance.",
    "champion_refined_m is at a quarter of MuJoCo's time step. champion_fell is a share of episodes, and "
    "champion_dragging the share of steps with the root on the ground. Invalid and unstable robots are "
    "totals over seeds. All else is a mean.",
    "gate_entropy (nats), top_expert_use and frozen_use are over the last generation. routing_spread is "
    "minus the final gate's routing loss over the first generation, at most √2. from_demo is the distance in "
    "latent space from CMA-ES's final mean. expert_m is the frozen expert's walk on its own body; its "
    "training is outside the budget of episodes.",
)
_FIXED_ASSUMPTION = (
    "On fixed bodies, distance_m is the mean over the last third of an arm's rounds, and a fall forfeits any "
    "gain. The bodies of a set share a controller, so intervals are over sets. top_expert_use is the busiest "
    "expert's share of the gate, and own_expert_use what a body gives to the expert that it uses most."
)
_SHARED = "a mixture of experts"
_HEADLINE = Finding(_SHARED, "move", "diverse robots farther than one controller of equal size", "equal size")
_FINDINGS = (
    Finding(_SHARED, "move", "evolved robots farther than one controller", r"\(m\) than (a par|one ex)"),
    Finding(_SHARED, "move", "robots farther than one controller for each", "that of a policy per robot"),
    Finding("the last generation of robots", "walk", "farther than the first", "under the final controller"),
)


def _means(runs: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    rules = {name: "sum" if name in ("invalid", "unstable") else "mean" for name in columns if name in runs}
    if not rules:
        return pd.DataFrame()
    return runs.groupby(["terrain", "arm"], sort=False).agg(rules).dropna(how="all").reset_index()


def _distances(runs: pd.DataFrame) -> pd.DataFrame:
    arms = runs.groupby(["terrain", "arm"], sort=False)["champion_m"]
    ends = [mean_of(each)[1:3] for _, each in arms]
    return _means(runs, _WALKS).join(pd.DataFrame(ends, columns=["champion_low_m", "champion_high_m"]))


def _sentence(distances: pd.DataFrame, seconds: float) -> str:
    lead, *others = distances.to_dict("records")
    rivals = ", ".join(f"'{row['arm']}' {row['champion_m']:.2f}" for row in others)
    text = (
        f"Evolving on {lead['terrain']} ground with '{lead['arm']}', the first generation walks "
        f"{lead['first_m']:.2f} m in {seconds:g} s, the last {lead['last_m']:.2f} m and the champion "
        f"{lead['champion_m']:.2f} m, with a fall in {lead['champion_fell']:.0%} of its episodes"
    )
    return f"{text} (other champions: {rivals})." if rivals else f"{text}."


def _of_fixed_bodies(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.eco_moe.study import figures

    runs, task, tables = metrics_table(outcomes), outcomes[0].settings.task, labelled_tables(outcomes)
    seconds = task.steps * task.step_s
    claims = of_fixed_bodies(runs, seconds)
    means = _means(runs, ["distance_m", *_BUDGET, "top_expert_use", "own_expert_use"])
    walked = ", ".join(f"'{row['arm']}' {row['distance_m']:.2f}" for row in means.to_dict("records"))
    ground = runs["terrain"].iloc[0]
    text = f"With fixed bodies on {ground} ground, the metres walked in {seconds:g} s are: {walked}."
    names = {"headline": "The mixture's lead", "control": "The control's gap"}
    text += "".join(f" {names[each.role]} is {each.measured}." for each in claims)
    unknown = f"This run cannot tell whether {_SHARED} moves {_HEADLINE.rest}."
    return Summary(
        text,
        claims,
        [figures.fixed_bodies(tables["rounds"], tables["each_body"])],
        {"fixed_bodies": means},
        headline=_HEADLINE.headline(claims) or unknown,
        assumptions=[_FIXED_ASSUMPTION],
    )


def _of_evolution(arms: Sequence[Outcome]) -> Summary:
    from hwbed.methods.eco_moe.study import figures

    runs, task = metrics_table(arms), arms[0].settings.task
    claims: list[Claim] = []
    for terrain, own in runs.groupby("terrain", sort=False):
        claims += of_terrain(own, str(terrain))
    distances = _distances(runs)
    seconds = task.steps * task.step_s
    champions = _means(runs, [*_GAIT, "peak_fitness_m"])
    sentences = [_sentence(own, seconds) for _, own in distances.merge(champions).groupby("terrain")]
    overview = {
        "distances": distances,
        "champions": champions,
        "routing": _means(runs, _ROUTING),
        "budgets": _means(runs, _BUDGET),
    }
    first_arm = [each for each in arms if each.cell.labels == arms[0].cell.labels]
    best = max(first_arm, key=lambda each: each.result.metrics["champion_m"])
    standing = runs["champion_second_half_m"].median() < SLOW_M_S * seconds / 2
    return Summary(
        " ".join(sentences) + " champion.safetensors and champion.xml hold the first arm's best robot.",
        claims,
        list(figures.charts(runs, labelled_tables(arms))),
        {name: table for name, table in overview.items() if len(table)},
        headline=first_finding(claims, _FINDINGS),
        files=best.result.files,
        warnings=[_STANDING] if standing else [],
        assumptions=_ASSUMPTIONS,
    )


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    makers = {"fixed bodies": _of_fixed_bodies, "evolution": _of_evolution}
    parts = [makers[name](own) for name, own in by_part(outcomes, makers).items()]
    return joined_summaries(" ".join(part.conclusion for part in parts), parts)
