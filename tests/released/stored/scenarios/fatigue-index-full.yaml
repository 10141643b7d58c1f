study: fatigue-index
seed: 0
repeats: 3
model: facebook/opt-2.7b
dtype: bfloat16
prompts: 3045
new_tokens: 120
calibration_windows: 256
batch_size: 32
context:
  filler_tokens: [256, 1024, 1536]
  prompts: 256
  new_tokens: 120
overhead:
  batch_sizes: [1, 8, 32]
  rounds: 30
  prompt_tokens: 256
  decode_steps: 120
