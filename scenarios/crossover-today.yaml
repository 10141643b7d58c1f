# Does exclusive batching still win on the newest vLLM, and against SGLang, with their own defaults?
study: crossover
seed: 0
repeats: 3
gpus: [h200-sxm, rtx-pro-6000-server]
model: qwen3-8b
concurrency: [16, 32, 64, 128, 256, 512, 1024, 2048]
decode_shares: [0.1, 0.5, 0.9]
memory_bandwidths_gb_s: [800, 8000]
sweep:
  stack: [vllm, sglang]
