# GFlowNets trained by ACE and its baselines on equal reward evaluations: a 24×24 grid, bit sequences and a
# knapsack. `hwbed show ace` lists the sizes. This runs your environment alone:
#   --set own.environment=mine.py:name
study: ace
seed: 0
repeats: 6
