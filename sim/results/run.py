"""A finished simulation: its metrics, tables and invariants."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.sim.cost.step import PART_TITLES
from hwbed.sim.deployment import Deployment
from hwbed.sim.engine.fleet import Fleet
from hwbed.sim.engine.records import Records, chunks, filled_gap_bins, gap_percentiles_ns
from hwbed.sim.results.coverage import Extent
from hwbed.sim.results.percentiles import percentiles_in_place
from hwbed.sim.results.trust import Trust, judge, never_checked
from hwbed.sim.results.widths import Traits, kinds_of, rarest, shipped_widths, shortness
from hwbed.sim.traffic.requests import Traffic

_MUCH_RECOMPUTED = 0.1
LATENCIES = ("ttft", "tpot", "itl", "e2el")


@dataclass(frozen=True, eq=False)
class Run:
    """Made by `simulate`. Every figure is simulated."""

    deployment: Deployment
    traffic: Traffic
    served: NDArray[np.bool]
    failures: Mapping[str, int]
    """How many requests were refused, by reason."""
    _records: Records
    fleet: Fleet

    @cached_property
    def _lengths(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        chosen = self.served if self.failures else slice(None)
        return self.traffic.input_tokens[chosen], self.traffic.output_tokens[chosen]

    @property
    def _prefiller(self) -> Deployment:
        return self.fleet.prefill or self.deployment

    def _total(self, name: str) -> int:
        """Sum over the replicas that answer the clients."""
        return int(self._records.totals[name][self.fleet.prefill_replicas :].sum())

    def _work(self, name: str) -> int:
        """Sum over all the replicas."""
        return int(self._records.totals[name].sum())

    @property
    def _recomputed_tokens(self) -> int:
        return max(self._work("discarded_tokens") - self._work("resumed_tokens"), 0)

    @property
    def peak_running(self) -> int:
        """The largest batch of any replica."""
        return int(self._records.totals["peak_running"].max())

    @property
    def steps(self) -> int:
        """The engine steps of all replicas together."""
        return self._work("steps")

    @property
    def duration_s(self) -> float:
        """From the first request sent to the last token."""
        return self._duration_ns / 1e9

    @cached_property
    def _duration_ns(self) -> int:
        records = self._records
        return int(records.finished_ns.max() - records.sent_ns[0]) if len(records.sent_ns) else 0

    def extent(self) -> Extent:
        """Return the contexts, batches and model that this run had, to compare with a calibration's."""
        inputs, outputs = self._lengths
        squares = tokens = 0.0
        for part in chunks(len(inputs)):
            lengths = (inputs[part] + outputs[part]).astype(float)
            squares, tokens = squares + np.square(lengths).sum(), tokens + lengths.sum()
        return Extent(int(squares / max(tokens, 1)), self.peak_running).of_server(self.deployment)

    @cached_property
    def _traffic_traits(self) -> Traits:
        records, (inputs, outputs), clients = self._records, self._lengths, self.traffic.concurrency
        count, sent_ns = max(len(inputs), 1), records.sent_ns.sum(dtype=float)
        ttft_ns, e2el_ns = (
            times.sum(dtype=float) - sent_ns for times in (records.first_token_ns, records.finished_ns)
        )
        return Traits(
            rarest=0.0,
            pools=float(self.fleet.prefill_replicas > 0),
            short_outputs=shortness(outputs.sum() / count, 1000, 4),
            short_requests=shortness((inputs.sum() + outputs.sum()) / count, 2000, 125),
            waiting=float(ttft_ns / max(e2el_ns, 1)),
            lockstep=float(
                clients is not None and clients.max() > 1 and len(outputs) > 1 and not np.ptp(outputs)
            ),
        )

    def traits(self, server: Deployment, families: Mapping[str, int] | None = None) -> Traits:
        """Return what the error grows with, given the public runs' `families` of each kind. Not public."""
        families = shipped_widths().families if families is None else families
        return self._traffic_traits._replace(rarest=rarest(kinds_of(server), families))

    def trust(self) -> Trust:
        """Return this result's basis and error bands, and a warning if it leaves the calibrated range."""
        pools = [self.deployment, *([self.fleet.prefill] if self.fleet.prefill else [])]
        extent = self.extent()
        trusts = [judge(each, extent.of_server(each), self.traits(each)) for each in pools]
        trust = max(trusts, key=lambda each: each.bands.throughput)  # Of two pools, the less certain one.
        if self._records.cached_tokens.any():
            trust.warnings.append(never_checked(["prefix hits"]))
        return trust

    def _statistics_ms(self, percents: Sequence[float]) -> dict[str, list[float]]:
        """Return each latency's mean and then its percentiles."""
        records, outputs = self._records, self._lengths[1]
        found = {name: [math.nan] * (1 + len(percents)) for name in LATENCIES}

        def keep(name: str, mean_ns: float, percentiles_ns: Iterable[float]) -> None:
            found[name] = [float(value) / 1e6 for value in (mean_ns, *percentiles_ns)]

        if not len(outputs):
            return found
        # One buffer serves every latency: on long runs, fresh memory is the main cost.
        scratch = np.empty(len(outputs))
        for name, end_ns in (("ttft", records.first_token_ns), ("e2el", records.finished_ns)):
            np.subtract(end_ns, records.sent_ns, out=scratch)
            keep(name, scratch.sum() / len(scratch), percentiles_in_place(scratch, percents))
        np.subtract(records.finished_ns, records.first_token_ns, out=scratch)
        bins = filled_gap_bins(records.gap_counts, int(scratch.max()))
        if gaps := int(records.gap_counts[bins].sum()):
            percentiles_ns = gap_percentiles_ns(records.gap_counts, bins, np.array(percents, float))
            keep("itl", scratch.sum() / gaps, percentiles_ns)
            if outputs.min() == 1:  # Such requests have no TPOT.
                scratch, outputs = scratch[outputs > 1], outputs[outputs > 1]
            for part in chunks(len(outputs)):
                scratch[part] /= outputs[part] - 1
            keep("tpot", scratch.sum() / len(scratch), percentiles_in_place(scratch, percents))
        return found

    def metrics(self) -> dict[str, float]:
        """Return the metrics of `vllm bench serve`, and the engine's own.

        The duration runs from the first request sent to the last token. A latency that no request
        has, such as TPOT when every output is one token, is NaN.
        """
        records, completed = self._records, self._total("completed")
        inputs, outputs = (int(lengths.sum()) for lengths in self._lengths)
        per_s = 1e9 / self._duration_ns if completed else 0.0
        metrics = {
            "completed": completed,
            "failed": sum(self.failures.values()),
            "duration": self.duration_s,
            "total_input_tokens": inputs,
            "total_output_tokens": outputs,
            "request_throughput": completed * per_s,
            "output_throughput": outputs * per_s,
            "total_token_throughput": (inputs + outputs) * per_s,
        }
        for name, values in self._statistics_ms((50, 99)).items():
            keys = (f"{statistic}_{name}_ms" for statistic in ("mean", "median", "p99"))
            metrics.update(zip(keys, values, strict=True))
        if self._prefiller.prefix_caching:
            metrics["prefix_hit_rate"] = int(records.cached_tokens.sum()) / inputs if inputs else math.nan
        if self._prefiller.limits.memory.cpu_blocks:
            metrics["cpu_loaded_tokens"] = self._work("loaded_tokens")
        if self.deployment.limits.speculation.drafts:
            steps = self._work("drafted_steps")
            metrics["spec_decode_acceptance_length"] = (
                1 + self._work("accepted_tokens") / steps if steps else math.nan
            )
        return metrics | {
            "preemptions": int(records.preemptions.sum()),
            "recomputed_tokens": self._recomputed_tokens,
            "peak_running": self.peak_running,
            "mode_switches": self._work("mode_switches"),
        }

    def percentiles(self, percents: Sequence[float]) -> pd.DataFrame:
        """Return a row per percentile, with the four latencies in milliseconds."""
        if not all(0 <= percent <= 100 for percent in percents):
            raise InputError(f"percentiles must be from 0 to 100; got {list(percents)}.")
        columns = {f"{name}_ms": values[1:] for name, values in self._statistics_ms(percents).items()}
        return pd.DataFrame({"percentile": percents, **columns})

    def requests(self) -> pd.DataFrame:
        """Return a row per request, in the traffic's order. A failed request has no times."""
        records, traffic = self._records, self.traffic
        table = pd.DataFrame({"input_tokens": traffic.input_tokens, "output_tokens": traffic.output_tokens})
        table["failed"] = ~self.served
        for name in ("sent", "first_token", "finished"):
            table[f"{name}_s"] = np.nan
            table.loc[self.served, f"{name}_s"] = getattr(records, f"{name}_ns") / 1e9
        table["preemptions"] = np.zeros(len(table), np.int32)
        table.loc[self.served, "preemptions"] = records.preemptions
        more: dict[str, NDArray[Any]] = {}
        if self.traffic.conversation is not None:
            table["conversation"] = self.traffic.conversation
        if self._prefiller.prefix_caching:
            more["cached_tokens"] = records.cached_tokens
        if self.fleet.prefill_replicas:
            more["prefill_replica"] = records.transfers["replica"]
            more["prefilled_s"] = records.transfers["prefilled_ns"] / 1e9
            more["received_s"] = records.transfers["received_ns"] / 1e9
        if self.fleet.replicas > 1:
            more["replica"] = records.replica
        return table.join(pd.DataFrame(more, np.flatnonzero(self.served))) if more else table

    def _latencies_ms(self, until_ns: int = 2**62) -> dict[str, NDArray[np.float64]]:
        """Count only the time up to `until_ns`."""
        records, gaps = self._records, self._lengths[1] - 1
        first, last = np.minimum(records.first_token_ns, until_ns), np.minimum(records.finished_ns, until_ns)
        tpot_ns = (last - first) / np.where(gaps, gaps, np.nan)
        return {
            "ttft": (first - records.sent_ns) / 1e6,
            "tpot": tpot_ns / 1e6,
            "e2el": (last - records.sent_ns) / 1e6,
        }

    def request_latencies(self) -> pd.DataFrame:
        """Return the served requests' TTFT, TPOT and E2EL, under their rows of `requests`."""
        return pd.DataFrame(self._latencies_ms(), np.flatnonzero(self.served)).add_suffix("_ms")

    def timeline(self) -> pd.DataFrame:
        """Return sampled steps. Columns from `steps` on are running totals as of the step's end.

        A fleet's table has each `replica`'s steps in turn. Those that prefill come first.
        """
        parts = [
            own[:rows] for own, rows in zip(self._records.timeline, self._records.totals["rows"], strict=True)
        ]
        rows, prefillers = np.concatenate(parts), self.fleet.prefill_replicas
        table = pd.DataFrame({"start_s": rows["start_ns"] / 1e9, "end_s": rows["end_ns"] / 1e9})
        servers = [self._prefiller] * prefillers + [self.deployment] * (len(parts) - prefillers)
        pages = [each.limits.memory.pages * each.limits.ranks for each in servers]
        table["kv_usage"] = rows["used_pages"] / np.repeat(pages, [len(part) for part in parts])
        for name in ("waiting", "running", "exclusive", "decodes", "prefill_tokens"):
            table[name] = rows[name]
        for name in ("steps", "completed", "emitted_tokens", "computed_tokens"):
            table[name] = rows[name]
        table["exclusive_s"] = rows["exclusive_ns"] / 1e9
        if len(parts) > 1:
            table.insert(0, "replica", np.repeat(range(len(parts)), [len(part) for part in parts]))
        return table

    def sampled_steps(self) -> NDArray[np.void]:
        """Return the last replica's timeline as the engine wrote it, with each step's shape. Not public."""
        return self._records.timeline[-1, : self._records.totals["rows"][-1]]

    def step_parts(self) -> pd.DataFrame:
        """Return where the time of all steps went: a row for each part, with its seconds.

        `decode_s` is of the steps that only decode, and `prefill_s` of those with a prefill.
        """
        decode_s, prefill_s = self._records.part_seconds * self.deployment.cost.scale
        return pd.DataFrame({"part": PART_TITLES, "decode_s": decode_s, "prefill_s": prefill_s})

    def invariants(self) -> dict[str, bool]:
        """Compare the engine's own step-by-step counts with the traffic that it was given."""
        records, completed, first_ns = self._records, self._total("completed"), self._records.first_token_ns
        inputs, outputs = (int(lengths.sum()) for lengths in self._lengths)
        kept = self._work("computed_tokens") + self._work("reused_tokens") - self._work("discarded_tokens")
        kept -= self._work("rejected_tokens")
        limits, chunks_sent = self.deployment.limits, int(records.gap_counts.sum()) + completed
        is_token_by_token = limits.stream_interval == 1 and not limits.speculation.drafts
        in_order = (records.sent_ns < first_ns) & (first_ns <= records.finished_ns)
        return {
            "Every request is completed or counted as failed": (
                completed + sum(self.failures.values()) == len(self.traffic)
            ),
            "Every token is computed once, apart from recomputation, and every output is emitted": (
                kept == (2 if self.fleet.prefill_replicas else 1) * inputs + outputs - completed
                and self._total("emitted_tokens") == outputs
                and (chunks_sent == outputs if is_token_by_token else chunks_sent <= outputs)
            ),
            "Every KV block is returned": not records.totals["used_pages"].any(),
            "Each request is sent, then starts, then finishes": bool(in_order.all()),
        }

    def failure_warnings(self) -> list[str]:
        """Say which requests failed, and why."""
        return [
            f"{count:,} of {len(self.traffic):,} requests failed, having {reason}. "
            "They count under `failed` and in no other metric."
            for reason, count in self.failures.items()
        ]

    def warnings(self) -> list[str]:
        """Return the traffic's notes, why requests failed, and whether preemption wasted much work."""
        warnings = [*self.traffic.notes, *self.failure_warnings()]
        limits, inputs = self._prefiller.limits, self._lengths[0]
        room = limits.max_num_batched_tokens - self.peak_running // limits.ranks + 1
        if not limits.chunked_prefill and inputs.max(initial=0) > room:
            warnings.append(
                f"Some prompts do not fit the token budget of {limits.max_num_batched_tokens:,} beside the "
                "decodes, and are computed in chunks. The real server refuses or starves them, unless you "
                "set enable_chunked_prefill or raise the budget."
            )
        if self._recomputed_tokens <= _MUCH_RECOMPUTED * self._work("computed_tokens"):
            return warnings
        waste = (
            f"Over {_MUCH_RECOMPUTED:.0%} of the tokens computed were lost to preemption "
            "(`recomputed_tokens`). Try a lower engine.max_num_seqs"
        )
        if not self.deployment.limits.reserve_full_prompt:
            waste += ", or under MB engine.scheduler_reserve_full_isl: true"
        return [*warnings, f"{waste}."]
