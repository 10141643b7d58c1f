# Written by `python3 run.py reference accuracy`. docs/accuracy.md gives the method.
bands:
  calibrated:
    throughput: 0.047
    mean_ttft: 0.103
    mean_tpot: 0.123
    mean_e2el: 0.049
    p99_ttft: 0.22
    p99_tpot: 0.216
  carried over:
    throughput: 0.213
    mean_ttft: 1.019
    mean_tpot: 0.216
    mean_e2el: 0.265
    p99_ttft: 0.68
    p99_tpot: 0.216
  datasheet only:
    throughput: 0.235
    mean_ttft: 1.019
    mean_tpot: 0.223
    mean_e2el: 0.265
    p99_ttft: 0.68
    p99_tpot: 0.258
checked:
  stack: vllm-2025-12
  active_parameters_b: [3.4, 70.6]
  context_tokens: 16384
  decodes: 2048
  features:
  - moe
  - multi-gpu
  - quantized
