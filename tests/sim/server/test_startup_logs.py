"""The memory model against what vLLM logged as it started."""

import csv

import numpy as np
import pytest
import yaml

from hwbed import InputError, sim

GIB = 2**30
# Rows that give no release. The oldest stack stands in for 2024, whose row has only weights.
STACKS = {"July 2024": "0.8", "July 2025": "2025-07", "Aug 2025": "2025-08", "unknown": "0.11"}
REFUSED = "vLLM refused to start"
# This checkpoint keeps chosen modules at 16 bits, and the rebuilt config does not list them.
UNSLOTH = "qwen2.5-0.5b-unsloth-bnb-4bit"


@pytest.fixture(scope="module")
def rows(data):
    with (data / "startup_logs/logs.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def deployed(data, row, **changes):
    engine = {key: yaml.safe_load(value) for key, value in (flag.split("=") for flag in row["flags"].split())}
    if (row["model"], row["vllm_version"]) == ("gpt-oss-120b", "0.11.0"):
        engine["gpu_memory_utilization"] = 0.95  # The test below has the evidence.
    model = data / "startup_logs" / row["config"] if "/" in row["config"] else row["config"]
    stack = "vllm-" + STACKS.get(row["vllm_version"], row["vllm_version"])
    return sim.deploy(row["gpu"], model, stack=stack, **engine | changes)


def errors(data, rows, column, predict):
    known = [row for row in rows if row[column] and REFUSED not in row["source"] and row["model"] != UNSLOTH]
    return np.array([abs(predict(deployed(data, row)) / float(row[column]) - 1) for row in known])


def test_weights(data, rows):
    found = errors(data, rows, "reported_weights_gib", lambda server: server.memory.weights / GIB)
    print(f"\nweights: {len(found)} rows, median {np.median(found):.2%}, worst {found.max():.2%}")
    assert len(found) >= 33
    assert found.max() < 0.02


@pytest.mark.parametrize(
    ("column", "predict"),
    [
        ("reported_kv_gib", lambda server: server.memory.kv_cache / GIB),
        ("reported_kv_tokens", lambda server: server.kv_cache_tokens),
    ],
)
def test_kv_capacity(data, rows, column, predict):
    found = errors(data, rows, column, predict)
    print(f"\n{column}: {len(found)} rows, median {np.median(found):.2%}, worst {found.max():.2%}")
    assert len(found) >= 26
    assert np.median(found) < 0.03
    assert found.max() < 0.15


def test_the_row_that_did_not_start(data, rows):
    (row,) = (row for row in rows if REFUSED in row["source"])
    with pytest.raises(InputError, match=r"would not start: one request of 32,000"):
        deployed(data, row)
    weights = deployed(data, row, max_model_len=None).memory.weights
    assert weights / GIB == pytest.approx(float(row["reported_weights_gib"]), rel=0.02)


def test_the_larger_gpt_oss_had_a_twentieth_more_of_the_gpu(data, rows):
    """The two models have the same vocabulary and widths, and so the same activations."""
    small, large = (row for row in rows if "gpt-oss" in row["model"] and row["vllm_version"] == "0.11.0")
    held = [float(row["reported_weights_gib"]) + float(row["reported_kv_gib"]) for row in (small, large)]
    assert (held[1] - held[0]) * GIB / deployed(data, small).gpu.memory_bytes == pytest.approx(0.05, abs=1e-3)


def test_the_unsloth_row_lies_between_four_and_sixteen_bits(data, rows):
    (row,) = (row for row in rows if row["model"] == UNSLOTH)
    server = deployed(data, row)
    assert server.memory.weights < float(row["reported_weights_gib"]) * GIB < 2 * server.model.parameters
