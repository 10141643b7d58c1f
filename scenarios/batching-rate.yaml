# Four schedulers on an RTX PRO 6000 as bursty traffic rises into overload.
study: serving
seed: 0
repeats: 3
gpu: rtx-pro-6000-server
model: qwen3-8b
stack: vllm-2025-12
workload:
  requests: 10000
  input_tokens: {lognormal: {mean: 1000, sigma: 0.8}}
  output_tokens: {gamma: {mean: 220, shape: 2}}
  burstiness: 0.5
sweep:
  workload.rate: [1, 2, 4, 6, 8, 10, 12]
  scheduler: [mb, eb, eb+, prefill-first]
