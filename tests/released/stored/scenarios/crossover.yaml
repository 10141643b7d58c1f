study: crossover
seed: 0
repeats: 3
gpus: [h200-sxm, rtx-pro-6000-server]
model: qwen3-8b
models: [qwen3-0.6b, qwen3-4b, qwen3-8b, qwen3-30b-a3b, qwen3-32b]
stack: vllm-2025-12
engine:
  max_num_seqs: 2048
  max_num_batched_tokens: 18432
