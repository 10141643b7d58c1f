# Which serving configuration next, and which requests to accept? SP-UCB–OLP on a fleet that is too small.
# For your traffic: --set workload.trace=FILE. The prices are examples.
study: admission
seed: 0
repeats: 5   # enough to detect the control's 3%, by a pilot on seed 1000
workload:
  rate: 100   # requests a second; null keeps a trace's own times
serving:
  model: qwen3-8b
  configurations:
    - {gpu: h200-sxm}
    - {gpu: h200-sxm, engine: {quantization: fp8}, price_share: 0.8}
    - {gpu: h200-sxm, engine: {tensor_parallel_size: 2}}
    - {gpu: rtx-pro-6000-server}
    - {gpu: rtx-pro-6000-server, scheduler: eb}
  budget:
    h200-sxm: {gpus: 0.8, kv_gb: 80}
    rtx-pro-6000-server: {gpus: 0.8, kv_gb: 50}
  prices: {input: 0.05, output: 0.4}   # dollars for a million tokens
  targets: {ttft_ms: 2000, tpot_ms: 50}   # a request that misses one earns nothing
  switching_delay_s: 5
  crossover: {}   # the gate at other delays, and with half the budgets; null leaves it out
  unknown_lengths: true
scaling: {}   # regret against T and K; null leaves it out
