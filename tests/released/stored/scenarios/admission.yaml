study: admission
seed: 0
repeats: 5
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
  switching_delay_s: 5
  unknown_lengths: true
scaling: {}   # regret against T and K; null leaves it out
