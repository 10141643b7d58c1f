"""A simulated run in other tools' formats."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from hwbed.core.io.csv_writer import csv_bytes
from hwbed.serving.simulate.settings import Serving
from hwbed.sim import Run

MOST_STEPS = 100_000
MOST_REQUESTS = 50_000
_REQUEST_ARGUMENTS = ("input_tokens", "output_tokens", "conversation")


def requests_csv(run: Run) -> bytes:
    table = run.requests().join(run.request_latencies())
    return csv_bytes(table.reset_index(names="request"))


def _speculation(run: Run) -> dict[str, float]:
    steps, accepted, rejected = (
        run._work(name) for name in ("drafted_steps", "accepted_tokens", "rejected_tokens")
    )
    if not steps:
        return {}
    return {
        "spec_decode_acceptance_rate": 100 * accepted / (accepted + rejected),
        "spec_decode_num_drafts": steps,
        "spec_decode_draft_tokens": accepted + rejected,
        "spec_decode_accepted_tokens": accepted,
        "spec_decode_verified_tokens": accepted + rejected,
    }


def bench_json(run: Run, settings: Serving, metrics: Mapping[str, Any]) -> bytes:
    """Return what `vllm bench serve --save-result --save-detailed` writes, less the gaps between tokens."""
    table, latencies, workload = run.requests(), run.request_latencies(), settings.workload
    result = {
        "simulated": True,
        "model_id": settings.model.name,
        "num_prompts": len(table),
        "request_rate": workload.rate or "inf",
        "burstiness": workload.burstiness or 1.0,
        "max_concurrency": workload.concurrency,
        "request_goodput": None,
        **metrics,
        **_speculation(run),
        **{f"std_{name}": deviation for name, deviation in latencies.std(ddof=0).items()},
    }
    result = {name: None if pd.isna(value) else value for name, value in result.items()}
    result |= {
        "input_lens": table["input_tokens"].tolist(),
        "output_lens": table["output_tokens"].where(run.served, 0).tolist(),
        "start_times": table["sent_s"].fillna(0).tolist(),
        "ttfts": (table["first_token_s"] - table["sent_s"]).fillna(0).tolist(),
        "errors": ["refused" if failed else "" for failed in table["failed"].tolist()],
    }
    return json.dumps(result, allow_nan=False).encode()


def _step_events(run: Run) -> Iterator[dict[str, Any]]:
    """A pipeline's batches overlap, which those on one track must not. So it gets a track for each stage."""
    fleet = run.fleet
    for row in run.timeline().to_dict("records"):
        replica = row.get("replica", 0)
        server = fleet.prefill if fleet.prefill and replica < fleet.prefill_replicas else run.deployment
        track = (row["steps"] - 1) % server.limits.stages + 1
        place = {"pid": replica + 1, "tid": track, "ts": round(row["start_s"] * 1e6)}
        kind = "decode" if not row["prefill_tokens"] else "mixed" if row["decodes"] else "prefill"
        sizes = {name: row[name] for name in ("decodes", "prefill_tokens")}
        yield place | {"ph": "X", "name": kind, "dur": round(row["end_s"] * 1e6) - place["ts"], "args": sizes}
        load = {name: round(row[name], 3) for name in ("waiting", "running", "kv_usage")}
        yield place | {"ph": "C", "name": "load", "args": load}


def _request_events(run: Run) -> Iterator[dict[str, Any]]:
    table = run.requests().query("not failed").head(MOST_REQUESTS)
    for number, row in zip(table.index.tolist(), table.to_dict("records"), strict=True):
        place = {"pid": int(row.get("replica", 0)) + 1, "tid": 1, "cat": "request", "id": number}
        place |= {"name": "request"}
        sizes = {"request": number} | {name: row[name] for name in _REQUEST_ARGUMENTS if name in row}
        yield place | {"ph": "b", "ts": round(row["sent_s"] * 1e6), "args": sizes}
        yield place | {"ph": "n", "ts": round(row["first_token_s"] * 1e6), "name": "first token"}
        yield place | {"ph": "e", "ts": round(row["finished_s"] * 1e6)}


def _replica_events(run: Run) -> Iterator[dict[str, Any]]:
    prefills = run.fleet.prefill_replicas
    for number in range(run.fleet.replicas):
        name = f"Simulated replica {number}"
        if prefills:
            name += " (prefill)" if number < prefills else " (decode)"
        yield {"ph": "M", "pid": number + 1, "name": "process_name", "args": {"name": name}}


def timeline_json(run: Run) -> bytes:
    """Return Chrome's trace event format, with a process for each replica. Times are in microseconds."""
    events = [*_replica_events(run), *_step_events(run), *_request_events(run)]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":")).encode()


def timeline_warnings(run: Run) -> list[str]:
    steps = int(run.steps)
    if (shown := len(run.timeline())) == steps and run.served.sum() <= MOST_REQUESTS:
        return []
    return [
        f"timeline.json has {shown:,} of the {steps:,} steps, evenly spread, and at most the first "
        f"{MOST_REQUESTS:,} requests. For all of a stretch, lower workload.requests."
    ]
