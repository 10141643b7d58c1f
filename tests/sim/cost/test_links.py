"""Collectives against the bytes that each GPU must send, within a host and between hosts."""

import pytest
from ideal_gpu import H200_BYTES_PER_S, ideal, parts

from hwbed.sim.cost.probe import probe_step

# An H200's, in bytes a second. The network reaches four fifths of its rate.
LINK, NETWORK = 450e9, 0.8 * 50e9


def token_s(server):
    """Return what one more token of a prompt adds to the links' time."""
    return (parts(server, prompt=8192).links - parts(server, prompt=4096).links) / 4096


def test_tensor_parallelism_splits_the_work_and_pays_for_the_link():
    one, four = (ideal(changes={"link_latency_us": 5}, tensor_parallel_size=gpus).cost for gpus in (1, 4))
    all_reduce_s = 5e-6 + 2 * 3 / 4 * 4096 * 4096 * 2 / LINK
    norms_s = 4096 * 36 * 2 * 4 * 4096 / H200_BYTES_PER_S  # Every GPU does all of these.
    expected_s = (probe_step(one, 0, 0, 4096, 512) - norms_s) / 4 + norms_s + 2 * 36 * all_reduce_s
    assert probe_step(four, 0, 0, 4096, 512) == pytest.approx(expected_s, rel=1e-3)


def test_an_all_reduce_over_two_hosts_sends_an_eighth_over_the_network():
    byte_s = 2 * 7 / 8 / LINK + 2 * 1 / 2 / 8 / NETWORK
    assert token_s(ideal(tensor_parallel_size=16)) == pytest.approx(2 * 36 * 8192 * byte_s)


@pytest.mark.parametrize(
    ("gpu", "gpus", "byte_s"),
    [
        ("h200-sxm", 2, 1 / LINK),
        ("h200-sxm", 8, 1.2 / LINK),
        ("h200-sxm", 16, 1.2 / LINK + 2 * 1 / 2 / 8 / NETWORK),
        ("a100-sxm", 8, 2 * 7 / 8 / 300e9),
    ],
)
def test_a_switch_that_reduces_saves_passes_over_the_link_and_none_over_the_network(gpu, gpus, byte_s):
    server = ideal(gpu=gpu, changes={"all-reduce.switch": 1.0}, tensor_parallel_size=gpus)
    assert token_s(server) == pytest.approx(2 * 36 * 8192 * byte_s)


def test_the_ramp_costs_a_large_message_a_fixed_time_and_one_of_2_mib_half_of_that():
    plain, ramped = (ideal(changes={"all-reduce.ramp": on}, tensor_parallel_size=8) for on in (0.0, 1.0))
    half_s, whole_s = (parts(ramped, prompt=n).links - parts(plain, prompt=n).links for n in (256, 32_768))
    assert whole_s == pytest.approx(2 * 36 * 2**21 * 2 * 7 / 8 / LINK * 6 / 7, rel=0.01)
    assert half_s == pytest.approx(whole_s / 2, rel=0.01)


def test_a_rack_keeps_it_on_the_link():
    assert token_s(ideal(gpu="gb200", tensor_parallel_size=16)) == pytest.approx(
        2 * 36 * 8192 * 2 * 15 / 16 / 900e9
    )


def test_a_pair_in_a_mesh_has_one_wire_of_seven():
    pair, host = (token_s(ideal(gpu="mi300x", tensor_parallel_size=gpus)) for gpus in (2, 8))
    assert pair / host == pytest.approx(7 * (1 / 2) / (7 / 8))


@pytest.mark.parametrize(("ranks", "token_byte_s"), [(8, 7 / LINK), (16, 14 / LINK + 1 / NETWORK)])
def test_ranks_gather_each_others_tokens_and_scatter_the_results(ranks, token_byte_s):
    # Between two hosts, each GPU fetches one rank's tokens and passes them on within its own.
    server = ideal("qwen3-30b-a3b", data_parallel_size=ranks, enable_expert_parallel=True)
    assert token_s(server) == pytest.approx(2 * 48 * 4096 * token_byte_s)


@pytest.mark.parametrize(("ranks", "others", "bytes_per_s"), [(8, 7, 900e9), (32, 24, 0.8 * 100e9)])
def test_all_to_all_sends_a_token_once_to_each_gpu_that_needs_it(ranks, others, bytes_per_s):
    gpu = {"base": "b200-sxm", "link": {"between_nodes_gb_s": 100}}
    server = ideal("qwen3-30b-a3b", gpu, data_parallel_size=ranks, enable_expert_parallel=True)
    needed = 1 - (1 - 1 / ranks) ** 8
    assert token_s(server) == pytest.approx(2 * 48 * 4096 * needed * others / bytes_per_s)


@pytest.mark.parametrize(("tensor", "bytes_per_s"), [(4, LINK), (8, NETWORK)])
def test_a_pipelines_hop_carries_the_state_and_the_residual(tensor, bytes_per_s):
    one, two = (token_s(ideal(tensor_parallel_size=tensor, pipeline_parallel_size=n)) for n in (1, 2))
    assert two - one == pytest.approx(2 * 8192 / tensor / bytes_per_s)
