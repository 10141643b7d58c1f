"""Plans that take a second or so."""

import hwbed

L40S, H200 = {"gpu": "l40s", "price_per_hour": 1}, {"gpu": "h200-sxm", "price_per_hour": 3.5}
LENGTHS = {
    "input_tokens": {"lognormal": {"mean": 1000, "sigma": 0.8}},
    "output_tokens": {"gamma": {"mean": 100, "shape": 2}},
}
SILENT = {"quantization": ["none"], "kv_cache_dtype": ["auto"], "stack": ["vllm"], "scheduler": ["default"]}
"""With these given, a plan tries no change of its own."""
ONE = SILENT | {
    "tensor_parallel_size": [1],
    "pipeline_parallel_size": [1],
    "max_num_batched_tokens": [4096],
    "max_num_seqs": [256],
}
PLAN = {
    "study": "plan",
    "model": "qwen3-8b",
    "workload": LENGTHS | {"requests": 600, "rate": 30},
    "targets": {"p99_ttft_ms": 1500, "p99_tpot_ms": 80},
    "gpus": [L40S, H200],
    "search": ONE,
}


def plan(changes=None, *, out=None, **whole):
    """`changes` are overrides, and `whole` replaces top-level keys."""
    results = hwbed.run(PLAN | whole, overrides=changes or {}, out=out)
    assert results.ok, results.failures
    return results
