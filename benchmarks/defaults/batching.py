"""EB and EB+ with their defaults, on the lengths of two real traces, beside MB. Simulated. Needs HWBED_DATA.

Qwen3-8B on the newest vLLM serves each trace's first 4,000 requests that fit it, in a closed loop.
The figures are gains in throughput over MB.
"""

import itertools
import os
from pathlib import Path

import pandas as pd

from hwbed import sim
from hwbed.methods import batching

TRACES = {"Mooncake": "mooncake_conversation_trace.jsonl", "arXiv summaries": "vidur_arxiv_summarization.csv"}

if __name__ == "__main__":
    rows = {}
    for name, gpu, clients in itertools.product(TRACES, ("h200-sxm", "rtx-pro-6000-server"), (16, 512)):
        trace = sim.read_trace(Path(os.environ["HWBED_DATA"], "traces", TRACES[name]))
        server = sim.deploy(gpu, "qwen3-8b")
        trace = trace[trace.input_tokens + trace.output_tokens <= server.max_model_len][:4000]
        traffic = sim.Traffic(trace.input_tokens, trace.output_tokens, concurrency=clients)
        rates = {
            each: sim.simulate(server, traffic, batching.scheduler(each)).metrics()["total_token_throughput"]
            for each in ("mb", "eb", "eb+")
        }
        rows[name, gpu, clients] = {each: f"{rates[each] / rates['mb'] - 1:+.1%}" for each in ("eb", "eb+")}
    print(pd.DataFrame(rows).T)
