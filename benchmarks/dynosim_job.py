"""Times the speed job on NVIDIA's DynoSim. `speed.py` runs this in DynoSim's own environment."""

import json
import time

from dynamo.mocker import MockEngineArgs
from dynamo.replay import run_synthetic_trace_replay


def cpu_seconds(requests: int) -> float:
    engine = MockEngineArgs(
        block_size=16,
        num_gpu_blocks=27_000,
        max_num_seqs=256,
        max_num_batched_tokens=2048,
        aic_backend="vllm",
        aic_backend_version="0.24.0",
        aic_system="h100_sxm",
        aic_model_path="meta-llama/Meta-Llama-3.1-8B",
        aic_tp_size=1,
    )
    started = time.process_time()
    report = run_synthetic_trace_replay(512, 256, requests, request_rate=30, extra_engine_args=engine)
    spent = time.process_time() - started
    assert report.summary["completed_requests"] == requests
    return spent


if __name__ == "__main__":
    cpu_seconds(100)  # The first call loads its tables.
    print(json.dumps(sorted(cpu_seconds(10_000) for _ in range(5))[2]))
