import dataclasses

import numpy as np
import pytest

from hwbed import load_gpu, load_model, sim
from hwbed.methods.batching.probe import probe_step
from hwbed.sim.cost import Layers, no_prefill, with_chunk

IDEAL = {
    "weight_bandwidth_efficiency": 1,
    "kv_bandwidth_efficiency": 1,
    "matmul_efficiency": 1,
    "attention_efficiency": 1,
    "matmul_overlap": 1,
    "step_overhead_ms": 0,
    "decode_overhead_us": 0,
}


def cost(gpu="h200-sxm", model="qwen3-8b", calibration=IDEAL, **engine):
    return sim.deploy(load_gpu(gpu, calibration=calibration), model, **engine).cost


def test_an_ideal_decode_reads_the_weights_and_its_kv_once():
    read_bytes = 2 * (8_190_735_360 - 151_936 * 4096) + 147_456 * 1000  # all but the input embedding
    assert probe_step(cost(), 1, 1000, 0, 0) == pytest.approx(read_bytes / 4800e9)


def test_an_ideal_prefill_runs_at_the_peak_rate():
    head = 151_936 * 4096
    flops = 2 * (8_190_735_360 - 2 * head) * 8000 + 4 * 4096 * 36 * 8000 * 8001 / 2
    assert probe_step(cost(), 0, 0, 8000, 8000) == pytest.approx(flops / 989e12 + 2 * head / 4800e9)


@pytest.mark.parametrize("window", [1, 7, 30, 100])
def test_pairs_are_those_of_the_attention_mask(window):
    query, key = np.indices((40, 40))
    causal = (key <= query)[12:]
    sliding = causal & (query - key < window)[12:]
    assert (
        with_chunk(no_prefill(), Layers(2, 3, window), 12, 28).pairs == 2 * causal.sum() + 3 * sliding.sum()
    )


@pytest.mark.parametrize(("gpu", "factor"), [("rtx-pro-6000-server", 3.98), ("h200-sxm", 1.34)])
@pytest.mark.parametrize("bandwidth", [800, 8000])
def test_interference_belongs_to_the_kernel_not_the_bandwidth(gpu, factor, bandwidth):
    step = sim.deploy(load_gpu(gpu, memory_bandwidth_gb_s=bandwidth), "qwen3-8b").cost
    alone, mixed = (probe_step(step, 64, 2000, p, 512) - probe_step(step, 64, 1000, p, 512) for p in (0, 512))
    assert mixed / alone == pytest.approx(factor, abs=0.005)


def test_a_step_reads_the_experts_that_random_routing_touches():
    model, rng = load_model("qwen3-30b-a3b"), np.random.default_rng(0)
    touched = np.mean([len(np.unique(rng.random((10, 128)).argsort()[:, :8])) for _ in range(2000)])
    step = cost(model=model)
    added_s = probe_step(step, 10, 0, 0, 0) - probe_step(step, 1, 0, 0, 0)
    assert added_s == pytest.approx((touched - 8) / 128 * model.experts.bytes / 4800e9, rel=0.01)


def test_tensor_parallelism_splits_the_work_and_pays_for_the_link():
    one, four = (probe_step(cost(tensor_parallel_size=gpus), 0, 0, 4096, 512) for gpus in (1, 4))
    all_reduce_s = 5e-6 + 2 * 3 / 4 * 4096 * 4096 * 2 / 450e9
    assert four == pytest.approx(one / 4 + 2 * 36 * all_reduce_s)


@pytest.mark.parametrize(("gpu", "speedup"), [("h200-sxm", 2), ("a100-sxm", 1)])
def test_fp8_is_faster_only_where_the_gpu_has_it(gpu, speedup):
    model = load_model("qwen3-8b")
    fp8 = dataclasses.replace(model, dense=dataclasses.replace(model.dense, bits=8, arithmetic="fp8"))
    assert cost(gpu).dense_token_s / cost(gpu, fp8).dense_token_s == pytest.approx(speedup)
    assert cost(gpu).dense_read_s / cost(gpu, fp8).dense_read_s == pytest.approx(2)
