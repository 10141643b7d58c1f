# Why does EB gain more on RTX PRO 6000 than on H200: bandwidth, or the attention kernel?
study: crossover-causes
seed: 0
repeats: 3
gpus: [h200-sxm, rtx-pro-6000-server]
model: qwen3-8b
stack: vllm-2025-12
engine:
  max_num_seqs: 2048
  max_num_batched_tokens: 18432
concurrency: 2048
