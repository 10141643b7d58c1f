"""The training step, against closed forms, a schedule run op by op, and published steps."""

import contextlib
import itertools
from dataclasses import replace

import numpy as np
import pytest

from hwbed import InputError, load_gpu, load_model
from hwbed.methods.moe import simulate_step, training_job
from hwbed.methods.moe.experts import busiest_load, by_gpu, draw_visits, visit_chances
from hwbed.methods.moe.step.published import published_steps
from hwbed.methods.moe.step.refit import Corpus, refitted, scored
from hwbed.methods.moe.step.search import fastest
from hwbed.methods.moe.step.timing import Tuning, fitted, shipped_tuning, step_parts
from hwbed.methods.moe.study.accuracy import LEFT_OUT, OWN, kernel_errors, read_kernels, rows_of

EVEN = {"imbalance": 0, "jitter": 0, "micro_batch": 1}
PLAIN = "TP1 PP1 EP8 DP8"
IDEAL = {"link_latency_us": 0, "link_hop_us": 0, "link_efficiency": 1, "link_contention": 0}


def qwen(gpu="h200-sxm", gpus=8, **step):
    return training_job(gpu, "qwen3-30b-a3b", gpus, **step)


def work_of(job, k):
    return fastest(job, k, Tuning())[2]


def big():
    return load_gpu("h200-sxm", memory_gb=1000)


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


def test_the_busiest_gpu_is_that_of_drawn_tokens():
    rng = np.random.default_rng(0)
    popularity = rng.lognormal(0, np.sqrt(np.log1p(0.5**2)), (2000, 64))
    visits, _ = by_gpu(draw_visits(popularity, 4, 500, rng), 16)
    # 64 layers estimate a maximum that varies by 15% to about 2%.
    assert busiest_load(64, 4, 16, 500, 0.5, 0) == pytest.approx(visits.max(-1).mean() / 125, rel=0.05)


def test_mtp_adds_a_layer_and_a_pass_through_the_head():
    with_mtp, without = (training_job("gb300", "deepseek-v3", 256, mtp=mtp) for mtp in (None, False))
    added = (with_mtp.flops(8) - without.flops(8)) / with_mtp.step_tokens / 6
    assert 0.585e9 + 7168 * 129280 < added < 0.8e9 + 7168 * 129280  # with attention, and any projection
    assert training_job("gb300", "deepseek-v3", 256, framework="automodel").flops(8) == without.flops(8)


@pytest.mark.parametrize(
    ("step", "per_gpu"),
    [  # Mixtral has 45.1B parameters in its experts, and 1.6B outside.
        ({"layout": "TP1 PP1 EP8 DP16"}, 4 * (1.6 + 45.1 / 8) + 12 * 46.7 / 16),
        ({"layout": "TP1 PP1 EP1 DP16", "optimiser_precision": "bf16-moments"}, 46.7 * (4 + 8 / 16)),
        ({"layout": "TP1 PP1 EP1 DP16", "gradient_precision": "fp32"}, 46.7 * (6 + 12 / 16)),
        ({"layout": "TP1 PP1 EP1 DP16", "framework": "automodel"}, 46.7 * (4 + 4 / 16)),
        ({"layout": "TP1 PP1 EP1 FSDP16"}, 16 * 46.7 / 16 + 4 * 2 * 1.451),  # and two layers gathered
        ({"layout": "TP2 PP4 EP4 DP2"}, 4 * (0.467 / 2 + 45.1 / 16) + 12 * (0.467 / 4 + 45.1 / 16)),
    ],
)
def test_the_state_is_as_in_zero(step, per_gpu):
    job = training_job(big(), "mixtral-8x7b", 16, micro_batch=1, **step)
    assert simulate_step(job, 2).memory.state == pytest.approx(1e9 * per_gpu, rel=0.005)


def one_f_one_b(stages, chunks, passes):
    """Run Megatron's schedule op by op, with a layer's forward 1 and its backward 2, on one layer a stage.

    Return the time, and the most micro-batches whose activations the first stage holds.
    """
    table = [
        (batch, chunk)
        for first in range(0, passes, stages)
        for chunk in range(chunks)
        for batch in range(first, min(first + stages, passes))
    ]
    queues = []
    for rank in range(stages):
        ahead = stages - rank - 1 if chunks == 1 else 2 * (stages - rank - 1) + (chunks - 1) * stages
        forward = [(batch, chunk * stages + rank) for batch, chunk in table]
        backward = [(batch, (chunks + chunk + 1) * stages - 1 - rank) for batch, chunk in table]
        steady = itertools.chain(*zip(forward[ahead:], backward, strict=False))
        queues.append([*forward[:ahead], *steady, *backward[len(forward[ahead:]) :]])
    held = np.cumsum([1 if place < chunks * stages else -1 for _, place in queues[0]]).max() / chunks
    done, clocks = {(batch, -1): 0 for batch in range(passes)}, [0] * stages
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue and (queue[0][0], queue[0][1] - 1) in done:
                batch, place = queue.pop(0)
                start = max(clocks[rank], done[batch, place - 1])
                clocks[rank] = done[batch, place] = start + (1 if place < chunks * stages else 2) / chunks
    return max(clocks), held


@pytest.mark.parametrize(("stages", "chunks", "passes"), [(4, 1, 16), (8, 1, 4), (4, 3, 8), (2, 6, 2)])
def test_the_pipeline_equals_its_schedule_run_op_by_op(stages, chunks, passes):
    seconds, held = one_f_one_b(stages, chunks, passes)
    layout = f"TP1 PP{stages} VP{chunks} EP1 DP1"
    job = qwen(big(), stages, sequences=passes, layout=layout, **EVEN)
    parts = step_parts(work_of(job, 8)._replace(head_s=0, send_s=0), Tuning())
    busy_s = parts["dense"] + parts["experts"] + parts["host"]
    assert 1 + parts["pipeline"] / busy_s == pytest.approx(seconds / (3 * passes))

    def activations(gpus, **step):  # At this K, a layer's are far more than the logits.
        return simulate_step(
            qwen(load_gpu("h200-sxm", memory_gb=9999), gpus, **EVEN, **step), 128
        ).memory.activations

    layer = activations(1, sequences=1) / 50  # 48 are held, and the one at work takes as much as two
    assert activations(stages, sequences=passes, layout=layout) / layer == pytest.approx(
        held * 48 / stages + 2, rel=0.03
    )


def test_all_to_all_time_is_its_bytes_over_the_link():
    gpu = load_gpu("h200-sxm", memory_gb=1000, link={"bandwidth_gb_s": 1}, calibration=IDEAL)
    for k, deduplicate, copies in ((4, False, 4), (128, True, 8), (1, True, 1)):
        work = work_of(qwen(gpu, deduplicate=deduplicate, layout=PLAIN, **EVEN), k)
        assert work.link_s == pytest.approx(4 * (4096 * copies * 2048 * 2) * 7 / 8 / 1e9, rel=0.001)


def test_tokens_for_other_hosts_cross_the_network_once_if_deduplicated():
    gpu = load_gpu("h200-sxm", memory_gb=1000, link={"between_nodes_gb_s": 5})
    for deduplicate, copies in ((False, 64), (True, 1)):
        work = work_of(qwen(gpu, 16, deduplicate=deduplicate, layout="TP1 PP1 EP16", **EVEN), 128)
        assert work.network_s == pytest.approx(4 * 4096 * copies * 2048 * 2 / (0.8 * 5e9))
    assert work_of(qwen("gb200", 64, layout="TP1 PP1 EP64"), 8).network_s == 0  # One rack holds them.
    unstated = gpu.changed(link=gpu.link.model_copy(update={"between_nodes_gb_s": None}))
    assert qwen(unstated, 16).gpu.link.between_nodes_gb_s == 50


def test_overlap_hides_some_all_to_all_where_the_schedule_allows():
    def exchange_s(layout="TP1 PP1 EP16", **step):
        found = simulate_step(qwen(big(), 32, layout=layout, **EVEN, **step), 8)
        return found.parts_s["all_to_all"], found.overlapped

    (hidden_s, _), (whole_s, _) = exchange_s(), exchange_s(overlap=False)
    assert 0.3 * whole_s < hidden_s < 0.9 * whole_s
    assert exchange_s("TP1 PP2 VP2 EP16")[1] and exchange_s(PLAIN[:-4], overlap=True)[1]
    barred = ({"layout": "TP1 PP2 EP16"}, {"recompute": True}, {"sequences": 32})
    assert not any(exchange_s(overlap=True, **step)[1] for step in barred)


def test_tensor_parallelism_pays_in_transfers_for_what_it_saves_in_memory():
    one, four = (simulate_step(qwen(layout=f"TP{size} PP1 EP8", **EVEN), 8) for size in (1, 4))
    assert one.parts_s["tensor_sync"] == 0 < four.parts_s["tensor_sync"]
    assert four.memory.activations == pytest.approx(one.memory.activations / 4)
    assert four.parts_s["experts"] > one.parts_s["experts"]  # The same tokens, in smaller products.


def test_fp8_speeds_the_products_and_keeps_less():
    bf16, fp8 = (
        simulate_step(qwen(big(), layout=PLAIN, micro_batch=4, precision=it), 8) for it in ("bf16", "fp8")
    )
    assert (
        fp8.parts_s["experts"] < bf16.parts_s["experts"] and fp8.memory.activations < bf16.memory.activations
    )
    older, newer = (
        simulate_step(qwen("gb300", precision="mxfp8", framework=name), 8).seconds
        for name in ("megatron-26.04.01", "megatron")
    )
    assert newer < 0.9 * older


def test_imbalance_and_a_straggler_make_the_others_wait():
    even, skewed, slow = (
        simulate_step(qwen(layout=PLAIN, **EVEN | step), 8).parts_s
        for step in ({}, {"imbalance": 1}, {"straggler": 2})
    )
    working = even["dense"] + even["experts"]
    assert even["waiting"] < 0.01 * working < 0.1 * working < skewed["waiting"]
    assert slow["waiting"] == pytest.approx(working, rel=0.01)


def test_weight_traffic_saturates_while_arithmetic_grows_with_k():
    def growth(tokens):
        job = qwen(big(), sequence_tokens=tokens, layout=PLAIN, **EVEN)
        return simulate_step(job, 4).parts_s["experts"] / simulate_step(job, 1).parts_s["experts"]

    assert growth(128) < 1.3 and growth(16384) > 3


def test_memory_is_saved_by_the_cheapest_means_first():
    job = qwen("rtx-pro-6000-server", layout=PLAIN, micro_batch=1)
    steps = [simulate_step(job, k) for k in range(1, 41)]
    means = [(step.optimiser_precision, step.recomputed.split()[-1]) for step in steps]
    assert list(dict.fromkeys(means)) == [
        *itertools.product(("fp32", "bf16-moments"), ("nothing", "selective")),
        ("bf16-moments", "layers"),
    ]
    last = steps[-1].memory
    assert last.fits and last.needed + last.activations / (48 - last.recomputed_layers) > last.usable
    with pytest.raises(
        InputError, match=r"not fit 8 × rtx-pro-6000-server at K = 40.*recompute to the search"
    ):
        simulate_step(qwen("rtx-pro-6000-server", layout=PLAIN, recompute=False), 40)


def test_recomputing_every_layer_adds_a_third():
    none, every = (
        simulate_step(qwen(layout=PLAIN, recompute=again, **EVEN), 8).parts_s for again in (False, True)
    )
    assert every["experts"] / none["experts"] == pytest.approx(4 / 3)
    assert every["all_to_all"] / none["all_to_all"] == pytest.approx(6 / 4)


@pytest.mark.parametrize("k", [2, 32])
def test_the_search_returns_the_fastest_and_its_layout_can_be_given_back(k):
    job = training_job("h100-sxm", "deepseek-v3", 256, sequences=2048, precision="fp8")
    best = simulate_step(job, k)

    def timed(layout):
        recipe = job.recipe.model_dump() | {"layout": str(layout), "micro_batch": int(layout.micro_batch)}
        return simulate_step(replace(job, recipe=type(job.recipe)(**recipe)), k).seconds

    assert timed(best.layout) == pytest.approx(best.seconds)
    others = []
    for index in np.random.default_rng(k).choice(len(job.layouts.tensor), 40):
        with contextlib.suppress(InputError):
            others.append(timed(type(best.layout)(*(each[index] for each in job.layouts))))
    assert len(others) > 5 and min(others) >= best.seconds * (1 - 1e-9) and max(others) > 2 * best.seconds


def test_one_gpu_needs_no_link():
    gpu = big().changed(link=None)
    parts = simulate_step(qwen(gpu, 1), 8).parts_s
    assert parts["all_to_all"] == parts["pipeline"] == parts["gradient_sync"] == 0 < parts["optimiser"]
    with pytest.raises(InputError, match="has no `link`"):
        qwen(gpu, 2)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"layout": "TP3"}, "must make the 8 GPUs"),
        ({"layout": "TP1 PP2 DP2"}, "the sizes given make 4"),
        ({"layout": "PP2 EP8"}, "EP8 does not divide the 4 GPUs"),
        ({"layout": "EP3"}, "the 128 experts"),
        ({"layout": "PP8 VP8"}, "only 48 layers"),
        ({"layout": "PP1 VP2"}, "needs PP2"),
        ({"layout": "TP1 CP2"}, "context parallelism"),
        ({"layout": "TP1 TP2"}, "twice"),
        ({"layout": "TP0"}, "greater than 0"),
        ({"layout": "fast"}, "expected sizes such as"),
        ({"layout": PLAIN, "sequences": 100}, "Use a multiple of 8"),
        ({"framework": "deepspeed"}, "unknown framework"),
        ({"gpu": "a100-sxm", "precision": "fp8"}, "no FP8"),
    ],
)
def test_an_impossible_job_is_refused_with_its_cause(step, cause):
    with pytest.raises(InputError, match=cause):
        qwen(**step)


def test_published_steps_fit_and_are_predicted_with_their_model_left_out(data):
    published = list(published_steps(data))
    corpus = Corpus.of(published)  # It refuses a job that does not fit.
    steps = scored(corpus)
    assert len(steps) >= 141 and steps["model"].nunique() >= 10
    assert steps["error"].abs().median() <= 0.2 and steps["covered"].mean() >= 0.85
    assert (steps["predicted_gb"] / steps["measured_gb"]).dropna().between(0.9, 1.25).all()
    # What is shipped is this fit, and a user's call gives what was scored.
    found = refitted(corpus, steps)
    assert found["band"] == pytest.approx(fitted()["band"], rel=0.05)
    shipped = corpus.log_errors(shipped_tuning())
    assert shipped == pytest.approx(corpus.log_errors(Tuning(**found["tuning"])), abs=0.03)
    job, seconds, _ = published[0]
    assert simulate_step(job, 8).seconds == pytest.approx(seconds * np.exp(shipped[0]))


def test_the_band_is_wider_on_an_architecture_that_no_published_step_ran_on():
    assert simulate_step(qwen("mi300x"), 8).band > simulate_step(qwen(), 8).band > 1


@pytest.mark.parametrize("name", ["h200-sxm", "rtx-pro-6000-server"])
def test_the_expert_layer_is_within_20_percent_of_measured_kernels(data, name):
    gpu = load_gpu(name)
    rows = rows_of(read_kernels(data / "aiconfigurator/moe.parquet"), gpu)
    errors = kernel_errors(rows, gpu, np.random.default_rng(0)).set_index(["Predicted from", "Rows"])
    assert errors.loc[(OWN, "all"), "Count"] == 7290
    assert errors.loc[[(OWN, "all"), (OWN, "skewed"), (LEFT_OUT, "all")], "Median error (%)"].max() < 20


def test_hybrids_are_costed_and_sparse_attention_is_refused_by_name(data):
    job = training_job("h200-sxm", load_model(data / "model-folders/Qwen--Qwen3.5-35B-A3B"))
    assert work_of(job, 8).recurrent_s > 0
    assert 0.1 < job.flops(8) / simulate_step(job, 8).seconds / (8 * 989e12) < 0.6
    with pytest.raises(InputError, match="sparse attention"):
        training_job("h200-sxm", data / "model-folders/deepseek-ai--DeepSeek-V3.2")


def test_a_serving_engines_slowdowns_do_not_reach_training():
    slowed = {"slowdowns": {stack: {"dense.bf16.rate": 3} for stack in ("vllm", "vllm-2025-12")}}
    assert simulate_step(qwen(load_gpu("h200-sxm", calibration=slowed)), 8) == simulate_step(qwen(), 8)
    assert not qwen().constants.slowdowns
