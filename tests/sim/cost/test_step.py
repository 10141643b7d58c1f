import numpy as np
import pytest

from hwbed import InputError, load_gpu, load_model, sim
from hwbed.methods.batching import scheduler
from hwbed.sim.cost.constants import Constants
from hwbed.sim.cost.probe import probe_step
from hwbed.sim.cost.step import Layers, keys_held, no_prefill, step_seconds, with_chunk

IDEAL = {name: float(name.endswith(("efficiency", "overlap", "clock"))) for name in vars(Constants())}
IDEAL |= {"attention_kernel": "separate", "mixed_tile_rows": 1, "resident_tiles": 1}
HEAD = 151_936 * 4096
BODY = 8_190_735_360 - 2 * HEAD
SMALL_BYTES = 36 * 2 * (4 * 4096 + 3 * 12288)  # of one token's norms and activations


def cost(gpu="h200-sxm", model="qwen3-8b", changes=None, **engine):
    return sim.deploy(load_gpu(gpu, calibration=IDEAL | (changes or {})), model, **engine).cost


def test_an_ideal_decode_reads_the_weights_and_its_kv_once():
    read_bytes = 2 * (BODY + HEAD) + 147_456 * 1000
    assert probe_step(cost(), 1, 1000, 0, 0) == pytest.approx(read_bytes / 4800e9, rel=1e-3)


def test_an_ideal_prefill_runs_at_the_peak_rate():
    flops = 2 * BODY * 8000 + 4 * 4096 * 36 * 8000 * 8001 / 2
    expected_s = flops / 989e12 + (2 * HEAD + 8000 * SMALL_BYTES) / 4800e9
    assert probe_step(cost(), 0, 0, 8000, 8000) == pytest.approx(expected_s, rel=1e-3)


@pytest.mark.parametrize("window", [1, 7, 30, 100])
def test_pairs_are_those_of_the_attention_mask(window):
    query, key = np.indices((40, 40))
    causal = (key <= query)[12:]
    sliding = causal & (query - key < window)[12:]
    assert (
        with_chunk(no_prefill(), Layers(2, 3, window), 12, 28).pairs == 2 * causal.sum() + 3 * sliding.sum()
    )


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("gpu", ["h200-sxm", "rtx-pro-6000-server"])
def test_another_chunk_or_decode_never_shortens_a_step(gpu, ranks):
    step, rng = sim.deploy(gpu, "qwen3-30b-a3b", data_parallel_size=ranks).cost, np.random.default_rng(0)
    for _ in range(300):
        decodes, context, start, first, second = (int(n) for n in 2 ** rng.uniform(0, (9, 14, 15, 12, 12)))
        one, keys = with_chunk(no_prefill(), step.layers, start, first), keys_held(step.layers, context)
        before_s = step_seconds(step, decodes, decodes * keys, one)
        assert (
            step_seconds(step, decodes, decodes * keys, with_chunk(one, step.layers, 0, second)) >= before_s
        )
        assert step_seconds(step, decodes + 1, (decodes + 1) * keys, one) >= before_s


def test_a_request_must_fit_in_one_ranks_memory():
    server = sim.deploy("h200-sxm", "qwen3-30b-a3b", data_parallel_size=4, kv_cache_tokens=2000)
    run = sim.simulate(server, sim.Traffic([1000, 3000], [5, 5]), scheduler("mb"))
    assert (run.metrics()["completed"], run.metrics()["failed"]) == (1, 1)


def kv_mixing_factor(gpu, decodes=512):
    step = sim.deploy(gpu, "qwen3-8b").cost
    alone, mixed = (
        probe_step(step, decodes, 850, p, 512) - probe_step(step, decodes, 1, p, 512) for p in (0, 512)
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
    model, rng = load_model("qwen3-30b-a3b"), np.random.default_rng(0)
    touched = np.mean([len(np.unique(rng.random((10, 128)).argsort()[:, :8])) for _ in range(2000)])
    step = cost(model=model)
    added_s = probe_step(step, 10, 0, 0, 0) - probe_step(step, 1, 0, 0, 0)
    assert added_s == pytest.approx((touched - 8) / 128 * model.experts.bytes / 4800e9, rel=0.01)


def test_tensor_parallelism_splits_the_work_and_pays_for_the_link():
    link = {"link_latency_us": 5}
    one, four = (cost(changes=link, tensor_parallel_size=gpus) for gpus in (1, 4))
    all_reduce_s = 5e-6 + 2 * 3 / 4 * 4096 * 4096 * 2 / 450e9
    norms_s = 4096 * 36 * 2 * 4 * 4096 / 4800e9  # Every GPU does all of these.
    expected_s = (probe_step(one, 0, 0, 4096, 512) - norms_s) / 4 + norms_s + 2 * 36 * all_reduce_s
    assert probe_step(four, 0, 0, 4096, 512) == pytest.approx(expected_s, rel=1e-3)


@pytest.mark.parametrize(("gpus", "tokens"), [(2, 4), (4, 4), (8, 8), (8, 24)])
def test_expert_parallelism_waits_for_the_gpu_with_the_most_experts_to_read(gpus, tokens):
    rng = np.random.default_rng(0)
    draws = (np.unique(rng.random((tokens, 128)).argsort()[:, :8]) for _ in range(2000))
    busiest = np.mean([np.bincount(touched % gpus).max() for touched in draws])
    sliced, whole = (
        cost(model="qwen3-30b-a3b", tensor_parallel_size=gpus, enable_expert_parallel=on)
        for on in (False, True)
    )
    added_s = probe_step(whole, tokens, 0, 0, 0) - probe_step(sliced, tokens, 0, 0, 0)
    mean = 128 / gpus * (1 - (1 - 8 / 128) ** tokens)
    assert mean + added_s * 4800e9 / (load_model("qwen3-30b-a3b").experts.bytes / 128) == pytest.approx(
        busiest, rel=0.04
    )


def test_data_parallel_ranks_pool_their_slots_and_split_the_experts():
    one, two = (sim.deploy("h200-sxm", "qwen3-30b-a3b", data_parallel_size=ranks) for ranks in (1, 2))
    assert two.limits.max_num_seqs == 2 * one.limits.max_num_seqs
    freed = (two.kv_cache_tokens - one.kv_cache_tokens) * 98_304
    assert freed == pytest.approx(one.model.experts.bytes / 2, rel=0.02)
    assert 1.3 < probe_step(one.cost, 512, 1000, 0, 0) / probe_step(two.cost, 512, 1000, 0, 0) < 2


def test_a_request_must_fit_in_the_memory_of_one_data_parallel_rank():
    two = sim.deploy("h200-sxm", "qwen3-30b-a3b", data_parallel_size=2, kv_cache_tokens=1024 + 16)
    # vLLM reserves one block, and the only output token takes no KV.
    run = sim.simulate(two, sim.Traffic([1024, 1025], 1), scheduler("mb"), backend="simpy")
    assert run.served.tolist() == [True, False]


@pytest.mark.parametrize(
    ("gpu", "quantization", "speedup", "bits"),
    [
        ("h200-sxm", "fp8", 2, 8),
        ("a100-sxm", "fp8", 1, 8),
        ("b200-sxm", "fp4", 4, 4.5),
        ("h200-sxm", "fp4", 1, 4.5),
    ],
)
def test_small_formats_compute_faster_only_where_the_gpu_has_them(gpu, quantization, speedup, bits):
    plain, small = cost(gpu), cost(gpu, quantization=quantization)
    assert plain.dense_token_s / small.dense_token_s == pytest.approx(speedup)
    assert plain.dense_read_s / small.dense_read_s == pytest.approx(16 / bits)


def test_an_fp8_cache_holds_twice_the_tokens_and_reads_them_in_half_the_time():
    plain, small = (sim.deploy("h200-sxm", "qwen3-8b", kv_cache_dtype=kind) for kind in ("auto", "fp8"))
    assert small.kv_cache_tokens == pytest.approx(2 * plain.kv_cache_tokens, rel=1e-4)
    assert small.cost.attention.key_read_s == pytest.approx(plain.cost.attention.key_read_s / 2)


def test_without_cuda_graphs_the_launches_set_the_pace_of_small_steps():
    eager = cost(changes={"eager_layer_us": 300}, enforce_eager=True)
    assert probe_step(eager, 1, 10, 0, 0) == pytest.approx(36 * 300e-6)
    assert probe_step(eager, 0, 0, 8000, 8000) == probe_step(cost(), 0, 0, 8000, 8000)


@pytest.mark.parametrize(
    ("model", "engine", "message"),
    [
        ("qwen3-8b", {"data_parallel_size": 2}, "separate servers"),
        ("mixtral-8x7b", {"tensor_parallel_size": 16, "enable_expert_parallel": True}, "too few for 16"),
        ("qwen3-8b", {"quantization": "int4"}, "unknown quantization"),
    ],
)
def test_placements_that_cannot_work(model, engine, message):
    with pytest.raises(InputError, match=message):
        sim.deploy("h200-sxm", model, **engine)
