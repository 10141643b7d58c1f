# K*, layout, hours and cost for DeepSeek-V3's config on 256 GPUs, with the paper's constants.
study: moe-top-k
seed: 0
model: deepseek-v3
constants: paper
budget_tokens: 1.0e+12
clusters:   # Prices are examples until you give each an hourly_price, in dollars for one GPU.
  - {gpu: h100-sxm, gpus: 256}
  - {gpu: b200-sxm, gpus: 256}
  - {gpu: gb200, gpus: 256}
  - {gpu: h100-sxm, gpus: 64}
step:
  sequences: 4096
  sequence_tokens: 4096
  precision: fp8
crossover:
  link_gb_s: [64, 450, 900]
  passes: [4, 16, 64]
