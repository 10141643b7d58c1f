study: crossover-causes
seed: 0
repeats: 3
gpus: [h200-sxm, rtx-pro-6000-server]
model: qwen3-8b
engine:
  max_num_seqs: 2048
  max_num_batched_tokens: 18432
concurrency: 2048
