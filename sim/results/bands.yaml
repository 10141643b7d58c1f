# Written by `python3 run.py reference accuracy`. docs/accuracy.md gives the method.
throughput: 0.048
mean_ttft: 0.103
mean_tpot: 0.124
mean_e2el: 0.047
p99_ttft: 0.114
p99_tpot: 0.217
