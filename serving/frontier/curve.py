"""What one replica gives each user, and each GPU, as its clients double."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from hwbed.serving.search.labels import described, layout_words, server_keys
from hwbed.serving.simulate.settings import Serving
from hwbed.sim import Run, Traffic, simulate

PER_GPU, PER_USER = "tokens_per_s_per_gpu", "tokens_per_s_per_user"
_FEWEST_MEASURED = 128
_WAVES_MEASURED, _WAVES_APART = 4, 2
_MOST_CLIENTS = 16_384
_FULL_SHARE = 0.75
_INTERPOLATED = (PER_GPU, PER_USER, "mean_ttft_ms")


def _closed_loop(lengths: Traffic, clients: int) -> tuple[Traffic, slice]:
    """Return evenly spread lengths, and the requests that meet neither the first fill nor the drain."""
    apart, measured = _WAVES_APART * clients, max(_WAVES_MEASURED * clients, _FEWEST_MEASURED)
    by_size = np.argsort(lengths.input_tokens + lengths.output_tokens, kind="stable")
    places = (0.5 + np.arange(measured + 2 * apart) * (math.sqrt(5) - 1) / 2) % 1
    chosen = by_size[(places * len(lengths)).astype(int)]
    loop = Traffic(lengths.input_tokens[chosen], lengths.output_tokens[chosen], concurrency=clients)
    return loop, slice(apart, apart + measured)


def _point(run: Run, measured: slice, clients: int) -> dict[str, Any]:
    """By Little's law, requests end at the rate of the clients over the mean latency."""
    latencies = run._latencies_ms()
    per_gpu_s = 1e3 * clients / latencies["e2el"][measured].mean() / run.deployment.gpus
    inputs, outputs = (each[measured] for each in (run.traffic.input_tokens, run.traffic.output_tokens))
    tpot_ms = latencies["tpot"][measured][outputs > 1]
    return {
        "concurrency": clients,
        PER_GPU: per_gpu_s * outputs.mean(),
        PER_USER: 1e3 / tpot_ms.mean() if tpot_ms.any() else math.nan,
        "total_tokens_per_s_per_gpu": per_gpu_s * (inputs.mean() + outputs.mean()),
        "mean_ttft_ms": latencies["ttft"][measured].mean(),
    }


def curve(serving: Serving, lengths: Traffic) -> Iterator[dict[str, Any]]:
    """Yield a point for each number of clients, until they queue for the server's slots or memory."""
    server, policy = serving.deployment(), serving.scheduler.policy()
    named = {
        "gpu": serving.gpu.name,
        "deployment": described(serving),
        "layout": " ".join(layout_words(serving)),
        "gpus": server.gpus,
    }
    clients, scenario = 1, json.dumps(server_keys(serving))
    while clients <= min(server.limits.max_num_seqs * server.limits.ranks, _MOST_CLIENTS):
        loop, measured = _closed_loop(lengths, clients)
        run = simulate(server, loop, policy, timeline_rows=2)
        if run.failures:
            return
        trust = run.trust()
        bands = {"throughput_band": trust.bands.throughput, "mean_tpot_band": trust.bands.mean_tpot}
        yield named | _point(run, measured, clients) | bands | {"basis": trust.basis, "scenario": scenario}
        if run.peak_running < _FULL_SHARE * clients:
            return
        clients *= 2


def _fullest(points: pd.DataFrame, speed: float) -> dict[Any, Any]:
    """Return one layout's figures with the most clients that each get `speed`. Its points are in order."""
    place = int(np.flatnonzero(points[PER_USER] >= speed)[-1])
    fast, *slower = points.iloc[place : place + 2].to_dict("records")
    if not slower or not slower[0][PER_GPU] > fast[PER_GPU]:
        return fast
    share = math.log(fast[PER_USER] / speed) / math.log(fast[PER_USER] / slower[0][PER_USER])
    clients = int(fast["concurrency"] * 2**share)
    share = math.log2(clients / fast["concurrency"])
    between = {name: fast[name] ** (1 - share) * slower[0][name] ** share for name in _INTERPOLATED}
    return fast | between | {"concurrency": clients}


def at_speed(points: pd.DataFrame, speed: float) -> list[dict[Any, Any]]:
    """Return the most that each GPU gives, with each user getting at least this speed. The best is first."""
    layouts = (own for _, own in points.groupby("deployment", sort=False) if own[PER_USER].max() >= speed)
    best: dict[str, dict[Any, Any]] = {}
    for row in sorted((_fullest(own, speed) for own in layouts), key=lambda row: -row[PER_GPU]):
        best.setdefault(row["gpu"], row)
    return list(best.values())


def best_points(points: pd.DataFrame) -> pd.DataFrame:
    """Keep each GPU's points that no other beats on both axes, from the fastest for a user on."""
    kept = []
    for _, own in points.dropna(subset=PER_USER).groupby("gpu", sort=False):
        own = own.sort_values([PER_USER, PER_GPU], ascending=False, kind="stable")
        kept.append(own[own[PER_GPU] > own[PER_GPU].cummax().shift(fill_value=0.0)])
    return pd.concat(kept, ignore_index=True) if kept else points.iloc[:0]
