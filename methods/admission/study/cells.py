"""The study's two kinds of cell: a policy in the user's environment, and a point of the regret curves."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hwbed.core.study import Context, Result
from hwbed.methods.admission.oracle import Oracle
from hwbed.methods.admission.study.environments import Orthogonal
from hwbed.methods.admission.study.episode import LOST, Episode, Gateway, Market, play
from hwbed.methods.admission.study.fleet import Fleet
from hwbed.methods.admission.study.gateways import GATE, RULES, listening_gate, tuned_fixed, tuned_rule
from hwbed.methods.admission.study.policies import FIXED, LEARNER, ORACLE, make_policy
from hwbed.methods.admission.study.settings import Admission
from hwbed.sim.live import LiveServer

CONTROL = "control"
"""The paper's policy on another random stream, with `matters` of its requests going unpaid."""
_ROUNDING = 1e-9


def _checks(episode: Episode, oracle: Oracle) -> dict[str, bool]:
    return {
        "No run exceeds any budget": bool(episode.spent.max() <= 1 + _ROUNDING),
        "The oracle's saddle-point certificate holds": oracle.certificate.holds,
    }


def _oracle_table(market: Market, oracle: Oracle) -> pd.DataFrame:
    rows = [("mixture", name, share) for name, share in oracle.mixture.items()]
    rows += [("alone", name, each.value / oracle.value) for name, each in oracle.fixed.items()]
    rows += [("price", name, price) for name, price in zip(market.budget, oracle.prices, strict=True)]
    rows += [("budget", name, amount) for name, amount in market.budget.items()]
    rows += [("certificate", name, value) for name, value in oracle.certificate._asdict().items()]
    return pd.DataFrame(rows, columns=["what", "of", "value"])


@dataclass(frozen=True)
class Contest:
    settings: Admission
    policy: str
    delay_s: float = 0
    dwell: int = 1
    blind: bool = False
    budget_share: float = 1
    is_crossover: bool = False

    @property
    def name(self) -> str:
        conditions = {
            "switching delay": self.delay_s,
            "dwelling": self.dwell > 1,
            "unknown lengths": self.blind,
        }
        return ", ".join([self.policy, *(name for name, applies in conditions.items() if applies)])

    def market(self, context: Context) -> tuple[Market, Fleet | None]:
        settings = self.settings
        if own := settings.table or settings.orthogonal:
            return own.market(context), None
        assert settings.workload is not None
        traffic = settings.workload.traffic(context)
        if settings.linear:
            return settings.linear.market(traffic, context), None
        assert settings.serving is not None
        fleet = Fleet(settings.serving, traffic, self.budget_share)
        return fleet.market, fleet

    def _gateway(
        self, market: Market, oracle: Oracle, fleet: Fleet | None, servers: list[LiveServer], context: Context
    ) -> Gateway:
        name, alpha, rng = self.policy, self.settings.alpha, context.rng("policy")
        if name == CONTROL:
            return make_policy(LEARNER, market, oracle, context.rng("control"), alpha)
        if fleet and name == GATE:
            return listening_gate(fleet, servers, rng, alpha, self.delay_s, blind=self.blind)
        if fleet and name in RULES:
            return tuned_rule(name, fleet, servers)
        if fleet and name.startswith(FIXED):
            return tuned_fixed(list(market.population).index(name.removeprefix(FIXED)), fleet, servers, rng)
        return make_policy(name, market, oracle, rng, alpha, self.dwell)

    def run(self, context: Context) -> Result:
        market, fleet = self.market(context)
        oracle, servers = market.oracle(), fleet.servers() if fleet else []
        episode = play(
            self._gateway(market, oracle, fleet, servers, context),
            market,
            servers=servers,
            ready_at=fleet.ready_at(self.delay_s) if fleet and self.delay_s else None,
            progress=context.progress,
        )
        episode, served = fleet.finish(episode, servers) if fleet else (episode, Result({}))
        if self.policy == CONTROL:
            kept = context.rng("unpaid").random(market.horizon) >= self.settings.matters
            episode = replace(episode, paid=episode.paid & kept)
        reward, best, spent = episode.rewards.sum(), market.horizon * oracle.value, episode.spent
        metrics = {
            "reward": reward,
            "oracle_reward": best,
            "ratio": reward / best,
            "regret": best - reward,
            "admitted_share": episode.accepted.mean(),
            "lost_share": np.mean(episode.chosen == LOST),
            "switches": episode.switches,
            "fullest_budget_share": spent[-1].max(),
        }
        if fleet:
            metrics["revenue_per_hour"] = reward / np.ptp(fleet.arrival_s) * 3600
        tables, checks = {}, _checks(episode, oracle)
        if self.name == LEARNER:
            periods = episode.path["period"].unique()
            used = pd.DataFrame(spent[periods - 1], pd.Index(periods, name="period"), list(market.budget))
            used = used.reset_index().melt("period", var_name="of").assign(what="spent")
            tables["paths"] = pd.concat([episode.path, used], ignore_index=True)
        if self.policy == ORACLE:
            checks["Each configuration's own oracle is certified, and none beats the mixture"] = all(
                each.certificate.holds and each.value <= oracle.certificate.upper * (1 + _ROUNDING)
                for each in oracle.fixed.values()
            )
            tables["oracles"] = _oracle_table(market, oracle)
        return Result(
            {**metrics, **served.metrics},
            tables,
            checks={**checks, **served.checks},
            warnings=[*(fleet.warnings() if fleet else ()), *served.warnings],
        )


@dataclass(frozen=True)
class Growth:
    alpha: float
    horizon: int
    configurations: int

    def run(self, context: Context) -> Result:
        environment = Orthogonal(horizon=self.horizon, worse_configurations=self.configurations - 2)
        market = environment.market(context)
        oracle = market.oracle()
        policy = make_policy(LEARNER, market, oracle, context.rng("policy"), self.alpha)
        episode = play(policy, market, progress=context.progress)
        return Result({"adjusted_regret": episode.regret(oracle)}, checks=_checks(episode, oracle))
