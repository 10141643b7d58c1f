# pearl with one of the paper's models, at three budgets. It is sized for a GPU with 80 GB.
# For SQuAD passages: --set documents=dev-v1.1.json --set copies=1024
study: pearl
seed: 0
repeats: 5
parts: [refills, leaks]
model: Qwen/Qwen2.5-7B-Instruct   # or meta-llama/Llama-3.1-8B-Instruct
dtype: bfloat16
shards: 256
max_tokens: 48
refill_tokens: 24
asked: 12
draws: 4
public_facts: 24
sweep:
  epsilon: [8, 3, 1]
