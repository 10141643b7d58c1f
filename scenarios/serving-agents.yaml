# Coding agents on four servers: how much the router and a CPU tier of the cache save.
study: serving
seed: 0
gpu: h100-sxm
model: qwen3-30b-a3b
engine: {quantization: fp8}
replicas: 4
workload:
  requests: 6000  # turns, of all conversations together
  concurrency: 96  # agents at work
  shared_prefix: 6000  # the system prompt and the tools
  input_tokens: {lognormal: {mean: 900, sigma: 0.8}}  # what a turn adds: a tool's result
  output_tokens: {gamma: {mean: 200, shape: 2}}
  conversation:
    turns: {uniform: [4, 20]}
    think_s: {exponential: 3}  # the tool runs
sweep:
  router: [least-loaded, prefix-aware]
  engine.kv_offloading_size: [null, 200]
