"""The training step, against closed forms, published sizes and measured kernels."""

import numpy as np
import pytest

from hwbed import InputError, load_gpu, load_model
from hwbed.methods.moe import simulate_step, training_job
from hwbed.methods.moe.experts import by_gpu, draw_visits, visit_chances
from hwbed.methods.moe.kernel_costs import draw_pass, update
from hwbed.methods.moe.study.accuracy import LEFT_OUT, OWN, kernel_errors, read_kernels, rows_of

EVEN = {"imbalance": 0, "jitter": 0}


def qwen(gpu="h200-sxm", gpus=8, **step):
    return training_job(gpu, "qwen3-30b-a3b", gpus, **step)


def test_visit_chances_sum_to_k_and_stop_at_one():
    assert visit_chances(np.array([1.0, 10, 2, 1]), 2) == pytest.approx([0.25, 1, 0.5, 0.25])
    popularity = np.random.default_rng(0).lognormal(0, 2, (50, 16))
    for k in (1, 5, 16):
        assert visit_chances(popularity, k).sum(-1) == pytest.approx(np.full(50, k))


def test_even_routing_touches_the_expected_number_of_experts():
    visits, touched = by_gpu(draw_visits(np.ones((4000, 64)), 4, 10, np.random.default_rng(0)), 4)
    assert touched.sum(-1).mean() == pytest.approx(64 * (1 - (1 - 4 / 64) ** 10), rel=0.01)
    assert visits.sum(-1).mean() == pytest.approx(40, rel=0.01)


def test_flops_are_six_a_parameter_and_token_but_for_attention():
    job = qwen(sequence_tokens=1)
    unread = job.model.vocab_size * job.model.hidden_size  # The input table is looked up, not multiplied.
    assert job.flops(8) / job.step_tokens == pytest.approx(
        6 * (job.model.active_parameters - unread), rel=1e-3
    )


def test_the_state_is_sixteen_bytes_a_parameter_as_in_zero():
    big = load_gpu("h200-sxm", memory_gb=1000)
    assert qwen(big, 1).memory(8).state == pytest.approx(16 * 30.5e9, rel=0.005)
    # 16 GPUs are two copies of Mixtral's 8 experts: 45.1B parameters in experts, and 1.6B outside.
    mixtral = training_job(big, "mixtral-8x7b", 16)
    assert mixtral.memory(2).state == pytest.approx(4 * (1.6e9 + 45.1e9 / 8) + 12 * 46.7e9 / 16, rel=0.005)
    assert update(mixtral).expert_sync_s > 0 == update(qwen()).expert_sync_s


@pytest.mark.parametrize("recompute", [False, True])
def test_an_ordinary_pass_is_the_sum_of_its_slowest_blocks(recompute):
    job = qwen(recompute=recompute, jitter=0.2, straggler=1.1)
    forward, head_s, backward = draw_pass(job, 4, np.random.default_rng([0, 0]))
    # Between two all-to-alls a GPU runs its experts, or the dense blocks that lie there.
    if recompute:
        dense = [*forward.dense_s, head_s + forward.dense_s[-1], np.zeros(8)]
        dense += [*(backward.dense_s[1:] + forward.dense_s[:-1]), backward.dense_s[0]]
    else:
        dense = [*forward.dense_s, head_s, *backward.dense_s]
    sweeps = [forward, backward, *[forward] * recompute]
    expected = np.max(dense, 1).sum() + sum(s.experts_s.max(1).sum() + 2 * s.exchange_s.sum() for s in sweeps)
    assert sum(simulate_step(job, 4).ordinary_s.values()) == pytest.approx(expected, rel=1e-12)


def test_all_to_all_time_is_its_bytes_over_the_link():
    ideal = {"link_latency_us": 0, "link_hop_us": 0, "link_efficiency": 1, "link_contention": 0}
    gpu = load_gpu("h200-sxm", link={"bandwidth_gb_s": 10}, calibration=ideal)
    for k, deduplicate, copies in ((4, False, 4), (128, True, 8)):
        step = simulate_step(qwen(gpu, deduplicate=deduplicate, recompute=True, **EVEN), k)
        sent = 32 * 48 * 6 * (4096 * copies * 2048 * 2) * 7 / 8  # passes, layers, exchanges, bytes
        assert step.parts_s["all_to_all"] == pytest.approx(sent / 10e9, rel=0.02)  # The busiest gets 1% more.


def test_gradients_hide_behind_the_backward_pass_until_the_link_is_slow():
    # The lowest layer's have nothing left to hide behind.
    for bandwidth, low, high in ((450, 1 / 48, 1.01 / 48), (1, 0.9, 1)):
        job = qwen(load_gpu("h200-sxm", link={"bandwidth_gb_s": bandwidth}), **EVEN)
        exposed_s = simulate_step(job, 1).last_s["gradient_sync"] - update(job).embedding_sync_s
        assert low - 1e-9 <= exposed_s / (48 * update(job).dense_sync_s) < high


def test_imbalance_and_a_straggler_make_the_others_wait():
    even, skewed, slow = (
        simulate_step(qwen(**EVEN | step), 8).parts_s for step in ({}, {"imbalance": 1}, {"straggler": 2})
    )
    working = even["dense"] + even["experts"]
    assert even["waiting"] < 0.01 * working < 0.1 * working < skewed["waiting"]
    assert slow["waiting"] == pytest.approx(7 / 8 * working, rel=0.01)


def test_weight_traffic_saturates_while_arithmetic_grows_with_k():
    def growth(tokens):
        one, four = (
            simulate_step(qwen(sequence_tokens=tokens, **EVEN), k).parts_s["experts"] for k in (1, 4)
        )
        return four / one

    assert growth(128) < 1.3 and growth(16384) > 3


def test_recomputation_starts_where_activations_stop_fitting():
    job = qwen("rtx-pro-6000-server")
    counts = [job.memory(k).recomputed_layers for k in range(1, 33)]
    assert counts == sorted(counts) and counts[0] == 0 and 0 < counts[7] < counts[-1] < 48
    fewer = job.memory(32).needed + job.memory(32).activations / (48 - counts[-1])
    assert job.memory(32).fits and fewer > job.memory(32).usable
    none, some, every = (
        simulate_step(qwen(load_gpu("rtx-pro-6000-server", memory_gb=size), recompute=again), 8).seconds
        for size, again in ((500, False), (96, None), (96, True))
    )
    assert (some - none) / (every - none) == pytest.approx(counts[7] / 48, rel=0.1)
    with pytest.raises(InputError, match=r"does not fit 8 × rtx-pro-6000-server at K = 32.*or recompute"):
        simulate_step(qwen("rtx-pro-6000-server", recompute=False), 32)


def test_one_gpu_needs_no_link():
    gpu = load_gpu("h200-sxm", memory_gb=1000).changed(link=None)
    parts = simulate_step(qwen(gpu, 1), 8).parts_s
    assert parts["all_to_all"] == parts["waiting"] == 0 < parts["optimiser"]
    with pytest.raises(InputError, match="has no `link`"):
        qwen(gpu, 2)


@pytest.mark.parametrize(
    ("name", "gpus"), [("DeepSeek-V3", 256), ("gpt-oss-20b", 8), ("Mixtral-8x7B-v0.1", 8)]
)
def test_published_configs_train_below_the_peak(data, name, gpus):
    model = load_model(data / f"model-configs/{name}.json")
    job = training_job("h200-sxm", model, gpus)
    step = simulate_step(job, model.experts_per_token)
    assert (
        (0.1 if gpus == 8 else 0.05)
        < job.flops(model.experts_per_token) / step.seconds / (gpus * 989e12)
        < 0.65
    )


@pytest.mark.parametrize("name", ["h200-sxm", "rtx-pro-6000-server"])
def test_the_expert_layer_is_within_20_percent_of_measured_kernels(data, name):
    gpu = load_gpu(name)
    rows = rows_of(read_kernels(data / "aiconfigurator/moe.parquet"), gpu)
    errors = kernel_errors(rows, gpu, np.random.default_rng(0)).set_index(["Predicted from", "Rows"])
    assert errors.loc[(OWN, "all"), "Count"] == 7290
    assert errors.loc[[(OWN, "all"), (OWN, "skewed"), (LEFT_OUT, "all")], "Median error (%)"].max() < 20


@pytest.mark.parametrize(
    ("folder", "part"),
    [
        ("Qwen--Qwen3.5-35B-A3B", r"recurrent layers \(gated-delta\)"),
        ("deepseek-ai--DeepSeek-V3.2", "sparse attention"),
        ("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "experts that have no gate"),
    ],
)
def test_layers_whose_training_is_not_costed_are_refused_by_name(data, folder, part):
    with pytest.raises(InputError, match=part):
        training_job("h200-sxm", data / "model-folders" / folder)


def test_a_serving_engines_slowdowns_do_not_reach_training():
    slowed = {"slowdowns": {stack: {"dense.bf16.rate": 3} for stack in ("vllm", "vllm-2025-12")}}
    assert simulate_step(qwen(load_gpu("h200-sxm", calibration=slowed)), 8) == simulate_step(qwen(), 8)
    assert not qwen().constants.slowdowns


def test_tokens_for_other_hosts_cross_the_network():
    gpu = load_gpu("h200-sxm", link={"between_nodes_gb_s": 5})
    step = simulate_step(qwen(gpu, 16, recompute=False, **EVEN), 4)
    sent = 16 * 48 * 4 * (4096 * 4 * 2048 * 2) / 2  # passes, layers, exchanges, bytes, and the far half
    assert step.parts_s["all_to_all"] == pytest.approx(sent / (0.8 * 5e9), rel=0.03)
