# moe-top-k on a small MoE language model, whose constants are used if they pass. It is sized for a GPU.
study: moe-top-k
seed: 0
model: qwen3-30b-a3b
clusters:   # Prices are examples until you give each an hourly_price, in dollars for one GPU.
  - {gpu: h200-sxm, gpus: 8}
  - {gpu: rtx-pro-6000-server, gpus: 8}
training:
  task: language   # on the source of Python's standard library; for your own, --set training.text=FILE
  layers: 6
  hidden: 384
  expert_width: 384
  experts: 16
  ks: [1, 2, 4, 8, 16]
  context: 256
  batch: 16
  steps: 500
  budgets: [flops, time]
  optimiser: adam
  rates: [0.01, 0.03, 0.1]
  seeds: 3
