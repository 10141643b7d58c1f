# A hybrid mixture of experts on SGLang, with and without its own MTP layer as a drafter.
study: serving
seed: 0
gpu: h200-sxm
model: qwen3.5-35b-a3b
stack: sglang
engine: {tensor_parallel_size: 2, max_model_len: 32K}
workload:
  requests: 2000
  input_tokens: {lognormal: {mean: 2000, sigma: 0.6}}
  output_tokens: {gamma: {mean: 500, shape: 2}}
sweep:
  workload.concurrency: [4, 32, 256]
  engine.speculative_config: [null, {method: mtp, num_speculative_tokens: 3}]
