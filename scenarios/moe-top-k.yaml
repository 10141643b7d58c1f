# How many experts per token to train with, by FLOPs, wall-clock time and cost.
# It also tries the paper's claims on a toy. To skip that: --set constants=paper, or --set logs=FILE
study: moe-top-k
seed: 0
model: qwen3-30b-a3b
clusters:   # Prices are examples until you give each an hourly_price, in dollars for one GPU.
  - {gpu: h200-sxm, gpus: 8}
  - {gpu: rtx-pro-6000-server, gpus: 8}
step:
  sequences: 256
  sequence_tokens: 4096
