# GFlowNets trained on equal reward evaluations: ACE against a tempered explorer on a knapsack, and against
# training with no explorer as the reward gets sharper. `hwbed show ace` lists the sizes and the other tasks.
# This runs your environment alone:
#   --set own.environment=mine.py:name
study: ace
seed: 0
repeats: 10
