# Written by `python3 run.py reference accuracy`. docs/accuracy.md gives the method.
bands:
  calibrated:
    throughput: 0.048
    mean_ttft: 0.102
    mean_tpot: 0.122
    mean_e2el: 0.048
    p99_ttft: 0.222
    p99_tpot: 0.215
  carried over:
    throughput: 0.212
    mean_ttft: 0.976
    mean_tpot: 0.215
    mean_e2el: 0.265
    p99_ttft: 0.649
    p99_tpot: 0.222
  datasheet only:
    throughput: 0.245
    mean_ttft: 0.976
    mean_tpot: 0.226
    mean_e2el: 0.265
    p99_ttft: 0.649
    p99_tpot: 0.266
checked:
  active_parameters_b: [3.4, 70.6]
  context_tokens: 16384
  decodes: 2048
  gpus: 8
  features:
  - moe
  - quantized
