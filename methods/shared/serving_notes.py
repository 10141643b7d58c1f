"""What a serving result rests on, in words for its report."""

from collections.abc import Iterable, Iterator, Mapping

import pandas as pd

from hwbed.core.study import Metric
from hwbed.sim.deployment import Deployment
from hwbed.sim.results.calibrated import provenance
from hwbed.sim.results.trust import BASES
from hwbed.sim.stacks.stack import load_stack

_MOST_LISTED = 12
_FASTEST_PCIE_GB_S = 64


def assumptions(deployments: Iterable[Deployment], *, list_servers: bool = True) -> list[str]:
    deployments = list(deployments)
    servers = list(dict.fromkeys(map(_describe, deployments))) if list_servers else []
    if len(servers) > _MOST_LISTED:
        servers[_MOST_LISTED:] = [f"run.json has the other {len(servers) - _MOST_LISTED:,} servers."]
    return [
        "Step times come from FLOPs, bytes and constants fitted to measurements. A band is the error that "
        "90% of real runs like this one stay within, when they are left out of the fit "
        "(`hwbed run accuracy`). Two results closer than their band are a tie. Between schedulers, the "
        "narrower band of their difference counts.",
        "Latencies include the server's front end, and no network between the client and the server.",
        *dict.fromkeys(note for deployment in deployments for note in _notes(deployment)),
        *servers,
    ]


def _notes(deployment: Deployment) -> Iterator[str]:
    gpu, model = deployment.gpu, deployment.model
    yield f"The engine follows the rules and defaults of {load_stack(deployment.stack).title}."
    yield f"{gpu.name} {provenance(gpu, deployment.stack)}."
    yield from deployment.notes
    if model.expert_count:
        yield "Some experts are more popular than others, by one fitted spread for every model and text."
    if deployment.max_model_len > max(model.max_length, model.yarn_length):
        yield f"{model.name} is taken to be extended past its own {model.max_length:,} tokens."
    if deployment.gpus > 1 and gpu.link and gpu.link.bandwidth_gb_s <= _FASTEST_PCIE_GB_S:
        yield (
            "The link is as fast as in the measured host. Another PCIe host can be half as fast: set "
            "gpu.link."
        )


def fleet_notes(*, has_router: bool, has_pd: bool) -> Iterator[str]:
    if has_router:
        yield "The router takes no time, and knows every replica's load and cache exactly."
    if has_pd:
        yield (
            "Under pd, a prefill replica holds a prompt's KV until a decode replica has fetched it. The "
            "first token comes from the decode replica, as in vLLM."
        )


def _describe(deployment: Deployment) -> str:
    gpu, limits = deployment.gpu, deployment.limits
    ranks = f"{limits.ranks} ranks, each with " if limits.ranks > 1 else ""
    return (
        f"{deployment.model.name} on {deployment.gpus} × {gpu.name} ({gpu.memory_bandwidth_gb_s:,.0f} GB/s, "
        f"{gpu.tflops.bf16:,.0f} BF16 TFLOP/s): {ranks}{limits.max_num_seqs:,} slots, "
        f"{limits.max_num_batched_tokens:,} tokens a step, {deployment.kv_cache_tokens:,} tokens of KV "
        f"memory, {'with' if deployment.prefix_caching else 'no'} prefix caching; "
        f"{deployment.stack} with the attention kernel {deployment.attention_kernel}."
    )


def band_text(band: float) -> str:
    """A wide band reaches much further up than down, so it is given as a factor."""
    return f"±{band:.0%}" if band < 0.5 else f"within a factor of {1 + band:.1f}"


def failure_sentence(rows: pd.DataFrame) -> str:
    """Return what opens a conclusion if requests failed in any of these runs, whose figures omit them."""
    rows = rows.dropna(subset="failed")  # Some cells simulate nothing.
    if not rows["failed"].any() or not rows["completed"].any():
        return ""
    sent = rows["failed"] + rows["completed"]
    worst = (rows["failed"] / sent).to_numpy().argmax()
    count = f"{rows['failed'].iloc[worst]:,.0f} of {sent.iloc[worst]:,.0f} requests failed"
    if len(rows) > 1 and (rows["failed"].nunique() > 1 or sent.nunique() > 1):
        count = f"In {(rows['failed'] > 0).sum():,} of {len(rows):,} runs, up to {count}"
    return f"{count}, and the figures leave them out. "


def trust_sentence(rows: pd.DataFrame, metrics: Mapping[str, str]) -> str:
    """State each basis among these results, with its bands for the metrics named."""
    parts = []
    for basis in BASES:
        if len(own := rows[rows["basis"] == basis]):
            bands = (f"{label} {band_text(own[f'{name}_band'].max())}" for name, label in metrics.items())
            parts.append(f"{basis} ({', '.join(bands)})")
    return f"Basis: {'; in some cells '.join(parts)}."


THROUGHPUT = Metric(
    "total_token_throughput",
    "Total tokens per second",
    higher_is_better=True,
    band="throughput_band",
    scheduler_band="throughput_difference_band",
)
P99_TPOT = Metric(
    "p99_tpot_ms",
    "p99 TPOT (ms)",
    higher_is_better=False,
    band="p99_tpot_band",
    scheduler_band="p99_tpot_difference_band",
)
