"""The study's two kinds of cell: a policy in the user's environment, and a point of the regret curves."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hwbed.core.study import Context, Result
from hwbed.methods.admission.oracle import Oracle
from hwbed.methods.admission.study.environments import Orthogonal
from hwbed.methods.admission.study.episode import LEARNER, LOST, ORACLE, Episode, Market, make_policy, play
from hwbed.methods.admission.study.serving import Fleet
from hwbed.methods.admission.study.settings import Admission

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
    delayed: bool = False
    dwells: bool = False
    blind: bool = False

    @property
    def name(self) -> str:
        conditions = {"switching delay": self.delayed, "dwelling": self.dwells, "unknown lengths": self.blind}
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
        fleet = Fleet(settings.serving, traffic)
        return fleet.market, fleet

    def run(self, context: Context) -> Result:
        market, fleet = self.market(context)
        oracle, dwell = market.oracle(), fleet.dwell() if fleet and self.dwells else 1
        episode = play(
            make_policy(self.policy, market, oracle, context.rng("policy"), self.settings.alpha, dwell),
            market,
            estimates=fleet.estimates() if fleet and self.blind else None,
            ready_at=fleet.ready_at() if fleet and self.delayed else None,
            progress=context.progress,
        )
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
        periods = episode.path["period"].unique()
        used = pd.DataFrame(spent[periods - 1], pd.Index(periods, name="period"), list(market.budget))
        used = used.reset_index().melt("period", var_name="of").assign(what="spent")
        tables = {"paths": pd.concat([episode.path, used], ignore_index=True)} if self.name == LEARNER else {}
        checks = _checks(episode, oracle)
        if self.policy == ORACLE:
            checks["Each configuration's own oracle is certified, and none beats the mixture"] = all(
                each.certificate.holds and each.value <= oracle.certificate.upper * (1 + _ROUNDING)
                for each in oracle.fixed.values()
            )
            tables["oracles"] = _oracle_table(market, oracle)
        served = fleet.serve(episode) if fleet else Result({})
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
