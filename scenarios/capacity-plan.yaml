# The cheapest deployment that serves some traffic within latency targets. For your own traffic:
#   --set 'workload={trace: mine.csv}'
study: plan
seed: 0
model: qwen3-8b
workload:
  requests: 10000
  input_tokens: {lognormal: {mean: 1000, sigma: 0.8}}
  output_tokens: {gamma: {mean: 220, shape: 2}}
  rate: 50
targets:
  p99_ttft_ms: 500
  p99_tpot_ms: 40
confidence: 0.9
currency: USD
gpus:  # These prices are examples. Give your own, and drop `example`.
  - {gpu: l40s, price_per_hour: 1.0, example: true}
  - {gpu: a100-sxm, price_per_hour: 1.6, example: true}
  - {gpu: rtx-pro-6000-server, price_per_hour: 1.8, example: true}
  - {gpu: h100-sxm, price_per_hour: 2.8, example: true}
  - {gpu: h200-sxm, price_per_hour: 3.5, example: true}
