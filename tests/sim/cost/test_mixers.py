"""The cost of each kind of attention, and of recurrent layers."""

import numpy as np
import pytest
from ideal_gpu import H200_BYTES_PER_S, H200_FLOPS_PER_S, ideal, parts

from hwbed import sim
from hwbed.methods.batching import scheduler
from hwbed.sim.cost.attention import chunk_reads

BACKENDS = ["numba", "simpy"]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("window", [1, 7, 30, 100])
def test_keys_and_pairs_are_those_of_the_attention_mask(window, chunked):
    query, key = np.indices((40, 40))
    near = query // window == key // window if chunked else query - key < window
    mask = ((key <= query) & near)[12:]
    kind = ideal().cost.attention[0]._replace(span=window, chunked=chunked)
    assert chunk_reads(kind, 12, 28) == (mask.any(axis=0).sum(), mask.sum())


def decode_s(server, prompts, backend, part="Attention"):
    """Return a part of the one step in which every prompt has its second token."""
    run = sim.simulate(server, sim.Traffic(prompts, 2), scheduler("prefill-first"), backend=backend)
    assert run.timeline()["decodes"].max() == len(prompts)
    return run.step_parts().set_index("part").loc[part, "decode_s"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_window_applies_to_each_context_and_not_to_their_mean(backend):
    # Gemma 3 has 10 full layers, and 52 with a window of 1,024. A key takes 8,192 bytes.
    keys = 10 * (100 + 3900) + 52 * (100 + 1024)
    found_s = decode_s(ideal("gemma-3-27b", async_scheduling=False), [99, 3899], backend)
    assert found_s == pytest.approx(keys * 8192 / H200_BYTES_PER_S)


@pytest.mark.parametrize("backend", BACKENDS)
def test_chunked_layers_read_back_to_the_start_of_their_stretch(backend):
    # Llama 4 has 12 full layers, and 36 in stretches of 8,192. On two GPUs a key takes 2,048 bytes of each.
    server = ideal("llama-4-scout", tensor_parallel_size=2)
    keys = 12 * 9000 + 36 * (9000 - 8192)
    assert decode_s(server, [8999], backend) == pytest.approx(keys * 2048 / H200_BYTES_PER_S)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_long_context_holds_up_a_kernel_that_does_not_split_it(backend):
    def slowdown(kernel):
        server = ideal(changes={"attention_kernel": kernel, "resident_tiles": 128}, async_scheduling=False)
        return decode_s(server, [31_000 - 1] + [32 - 1] * 31, backend) / decode_s(server, [999] * 32, backend)

    assert slowdown("separate") == pytest.approx(1, rel=1e-3)
    # Each of its 8 KV heads has one of 128 multiprocessors, which reads at thrice its share of the bandwidth.
    assert slowdown("flash-attention-2") == pytest.approx(31_000 / 32_000 * 128 / 8 / 3, rel=0.04)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("context", [1000, 30_000])
def test_sparse_attention_scores_every_key_and_reads_the_best(data, backend, context):
    model = data / "model-folders/deepseek-ai--DeepSeek-V3.2"
    server = ideal(model, data_parallel_size=8, enable_expert_parallel=True, max_num_batched_tokens=4096)
    chosen_s = max(1152 / H200_BYTES_PER_S, 2 * 128 * (576 + 512) / H200_FLOPS_PER_S)
    scored_s = max(132 / H200_BYTES_PER_S, 2 * 64 * 128 / H200_FLOPS_PER_S)
    expected_s = 61 * (min(context, 2048) * chosen_s + context * scored_s)
    assert decode_s(server, [context - 1], backend) == pytest.approx(expected_s)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("context", "gpus"), [(10, 1), (20_000, 1), (10, 2)])
def test_a_recurrent_decode_reads_and_writes_its_state_at_any_context(backend, context, gpus):
    server = ideal("qwen3.5-35b-a3b", tensor_parallel_size=gpus, async_scheduling=False)
    found_s = decode_s(server, [context] * 3, backend, "Recurrent layers")
    assert found_s == pytest.approx(3 * 2 * 30 * 2_146_304 / gpus / H200_BYTES_PER_S)


def test_a_recurrent_prefill_is_linear_in_the_prompt():
    short, middle, long = (parts(ideal("qwen3.5-35b-a3b"), prompt=n).recurrent for n in (1000, 2000, 4000))
    assert long - middle == pytest.approx(2 * (middle - short))
    assert middle - short > 1000 * 30 * 7 * 32 * 128 * 128 / H200_FLOPS_PER_S
