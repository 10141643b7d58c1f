"""The step cost against the bytes and FLOPs of a model's config."""

import numpy as np
import pytest
from ideal_gpu import H200_BYTES_PER_S, H200_FLOPS_PER_S, ideal, parts

from hwbed import load_gpu, sim
from hwbed.methods.batching import scheduler
from hwbed.sim.cost.attention import Reads, Shape, chunk_reads
from hwbed.sim.cost.constants import plain_constants
from hwbed.sim.cost.probe import probe_step
from hwbed.sim.cost.step import load_of, step_parts, step_seconds, with_attention
from hwbed.sim.deployment import repriced

HEAD = 151_936 * 4096
BODY = 8_190_735_360 - 2 * HEAD
SMALL_BYTES = 36 * 2 * (4 * 4096 + 3 * 12288)  # of one token's norms and activations
EXPERT_BYTES = 48 * 3 * 2048 * 768 * 2  # of one of Qwen3-30B-A3B's, over all layers


def test_an_ideal_decode_reads_the_weights_and_its_kv_once():
    read_bytes = 2 * (BODY + HEAD) + 147_456 * 1000
    assert probe_step(ideal().cost, 1, 1000, 0, 0) == pytest.approx(read_bytes / H200_BYTES_PER_S, rel=1e-3)


def test_an_ideal_prefill_runs_at_the_peak_rate():
    flops = 2 * BODY * 8000 + 4 * 4096 * 36 * 8000 * 8001 / 2
    expected_s = flops / H200_FLOPS_PER_S + (2 * HEAD + 8000 * SMALL_BYTES) / H200_BYTES_PER_S
    assert probe_step(ideal().cost, 0, 0, 8000, 8000) == pytest.approx(expected_s, rel=1e-3)


def timed(cost, decodes, context, chunks):
    lengths = [tokens for _, tokens in chunks]
    shape = Shape(decodes, decodes, len(chunks), sum(lengths), max(lengths))
    (kind,) = cost.attention
    keys, pairs = zip(*(chunk_reads(kind, *chunk) for chunk in chunks), strict=True)
    reads = Reads(decodes * context, decodes * context**2, sum(keys), sum(pairs), max(keys))
    load = with_attention(load_of(cost, shape, True), kind, shape, reads, True)
    return step_seconds(cost, step_parts(cost, load, True))


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("gpu", ["h200-sxm", "rtx-pro-6000-server"])
def test_another_chunk_or_decode_never_shortens_a_step(gpu, ranks):
    cost, rng = sim.deploy(gpu, "qwen3-30b-a3b", data_parallel_size=ranks).cost, np.random.default_rng(0)
    for _ in range(150):
        decodes, context, start, first, second = (int(n) for n in 2 ** rng.uniform(0, (9, 14, 15, 12, 12)))
        least_s = timed(cost, decodes, context, [(start, first)]) * (1 - 1e-12)
        assert timed(cost, decodes, context, [(start, first), (0, second)]) >= least_s
        assert timed(cost, decodes + 1, context, [(start, first)]) >= least_s


def kv_mixing_factor(gpu, decodes=512):
    server = sim.deploy(gpu, "qwen3-8b", stack="vllm-2025-12")
    server = repriced(server, plain_constants(server.gpu, server.attention_kernel))
    alone, mixed = (
        parts(server, decodes, 850, prompt).attention - parts(server, decodes, 1, prompt).attention
        for prompt in (0, 512)
    )
    return mixed / alone


@pytest.mark.parametrize(("gpu", "in_the_traces"), [("rtx-pro-6000-server", 3.98), ("h200-sxm", 1.34)])
def test_mixing_multiplies_the_kv_cost_as_in_the_step_traces(gpu, in_the_traces):
    assert kv_mixing_factor(gpu) == pytest.approx(in_the_traces, rel=0.15)
    assert kv_mixing_factor(load_gpu(gpu, calibration={"interference": 0})) == pytest.approx(1)


def test_interference_belongs_to_the_kernel_not_the_bandwidth():
    assert kv_mixing_factor(load_gpu("h200-sxm", memory_bandwidth_gb_s=1597)) < 1.2
    assert kv_mixing_factor(load_gpu("h200-sxm", calibration={"attention_kernel": "flash-attention-2"})) > 3


def test_a_step_reads_the_experts_that_random_routing_touches():
    rng = np.random.default_rng(0)
    touched = np.mean([len(np.unique(rng.random((10, 128)).argsort()[:, :8])) for _ in range(2000)])
    read_bytes = parts(ideal("qwen3-30b-a3b"), 10).experts * H200_BYTES_PER_S
    assert read_bytes == pytest.approx(touched * EXPERT_BYTES, rel=0.01)


@pytest.mark.parametrize(("gpus", "tokens"), [(2, 4), (4, 4), (8, 8), (8, 24)])
def test_expert_parallelism_waits_for_the_gpu_with_the_most_experts_to_read(gpus, tokens):
    rng = np.random.default_rng(0)
    draws = (np.unique(rng.random((tokens, 128)).argsort()[:, :8]) for _ in range(2000))
    busiest = np.mean([np.bincount(touched % gpus).max() for touched in draws])
    only_reads = dict.fromkeys(("routing.bytes", "routing.foreign", "routing.tile"), 0.0)
    server = ideal(
        "qwen3-30b-a3b", changes=only_reads, tensor_parallel_size=gpus, enable_expert_parallel=True
    )
    assert parts(server, tokens).experts * H200_BYTES_PER_S / EXPERT_BYTES == pytest.approx(busiest, rel=0.04)


@pytest.mark.parametrize("backend", ["numba", "simpy"])
def test_ranks_split_the_experts_and_their_requests_but_not_the_dense_weights(backend):
    def decode_parts(ranks):
        server = ideal("qwen3-30b-a3b", data_parallel_size=ranks)
        run = sim.simulate(server, sim.Traffic([8] * 16, 40), scheduler("default"), backend=backend)
        return run.step_parts().set_index("part")["decode_s"]

    ratios = (decode_parts(2) / decode_parts(1))[["Experts", "Attention", "Dense matrices"]]
    assert ratios.tolist() == pytest.approx([0.5, 0.5, 1], rel=0.05)


@pytest.mark.parametrize(
    ("gpu", "quantization", "speedup", "bits"),
    [
        ("h200-sxm", "fp8", 2, 8),
        ("a100-sxm", "fp8", 1, 8),
        ("b200-sxm", "fp4", 4, 4.5),
        ("h200-sxm", "fp4", 1, 4.5),
        ("rtx-pro-6000-server", "fp4", 4, 4.5),
        ("rtx-pro-6000-server", "mixfp4", 2, 4.5),
        ("b200-sxm", "mixfp4", 1, 4.5),
        ("h200-sxm", "mixfp4", 1, 4.5),
    ],
)
def test_small_formats_compute_faster_only_where_the_gpu_has_them(gpu, quantization, speedup, bits):
    plain, small = ideal(gpu=gpu), ideal(gpu=gpu, quantization=quantization)
    assert parts(plain, prompt=8192).matrices / parts(small, prompt=8192).matrices == pytest.approx(
        speedup, rel=2e-3
    )
    assert parts(plain, 1).matrices / parts(small, 1).matrices == pytest.approx(16 / bits, rel=2e-3)


def test_an_fp8_cache_is_read_in_half_the_time():
    plain, small = (parts(ideal(kv_cache_dtype=kind), 8, 1000).attention for kind in ("auto", "fp8"))
    assert small == pytest.approx(plain / 2)


def test_without_cuda_graphs_the_launches_set_the_pace_of_small_steps():
    eager = ideal(changes={"eager_layer_us": 300}, enforce_eager=True).cost
    assert probe_step(eager, 1, 10, 0, 0) == pytest.approx(36 * 300e-6)
    assert probe_step(eager, 0, 0, 8000, 8000) == probe_step(ideal().cost, 0, 0, 8000, 8000)


def test_drafts_are_more_rows_for_the_matrices_but_one_read_of_the_kv():
    drafting = ideal(speculative_config={"method": "ngram", "num_speculative_tokens": 3})
    checked = parts(drafting, 128, 1000)
    assert (checked.matrices, checked.head) == (parts(ideal(), 512).matrices, parts(ideal(), 512).head)
    assert (checked.attention, checked.drafter) == (parts(ideal(), 128, 1000).attention, 0)


@pytest.mark.parametrize("backend", ["numba", "simpy"])
def test_a_draft_model_reads_its_weights_and_kv_for_each_draft(backend):
    server = ideal(speculative_config={"model": "qwen3-0.6b", "num_speculative_tokens": 3})
    run = sim.simulate(server, sim.Traffic([999], [2]), scheduler("default"), backend=backend)
    drafter = run.step_parts().set_index("part").loc["Drafter"]
    weights, head = 596_049_920, 151_936 * 1024
    assert drafter["decode_s"] == pytest.approx(
        3 * (2 * weights + 114_688 * 1000) / H200_BYTES_PER_S, rel=0.01
    )
    assert drafter["prefill_s"] > 2 * (weights - head) * 999 / H200_FLOPS_PER_S  # It prefills the prompt too.


@pytest.mark.parametrize("backend", ["numba", "simpy"])
def test_the_parts_sum_to_the_steps(backend):
    engine = {"tensor_parallel_size": 2, "data_parallel_size": 2, "speculative_config": {"method": "mtp"}}
    server, traffic = sim.deploy("h200-sxm", "qwen3.5-35b-a3b", **engine), sim.Traffic([50, 9000, 70], 9)
    run = sim.simulate(server, traffic, scheduler("default"), backend=backend)
    timeline, table = run.timeline(), run.step_parts().set_index("part")
    step_s, prefills = timeline["end_s"] - timeline["start_s"], timeline["prefill_tokens"] > 0
    assert table.sum().tolist() == pytest.approx([step_s[~prefills].sum(), step_s[prefills].sum()], rel=1e-5)
    assert (table.drop("Kernel launches") > 0).all(axis=None)
