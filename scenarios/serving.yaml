# One server under Poisson traffic: its latency and queue, and where its time and memory go.
study: serving
seed: 0
gpu: h200-sxm
model: qwen3-8b
workload:
  requests: 10000
  input_tokens: {lognormal: {mean: 1000, sigma: 0.8}}
  output_tokens: {gamma: {mean: 220, shape: 2}}
  rate: 15
