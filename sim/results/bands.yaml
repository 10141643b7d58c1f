# Written by `python3 run.py reference accuracy`. docs/accuracy.md gives the method.
throughput: 0.048
mean_ttft: 0.102
mean_tpot: 0.122
mean_e2el: 0.048
p99_ttft: 0.222
p99_tpot: 0.215
