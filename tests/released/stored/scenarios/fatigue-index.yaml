study: fatigue-index
seed: 0
repeats: 3
model: distilbert/distilgpt2
prompts: 20
new_tokens: 48
calibration_windows: 24
batch_size: 48
repeat_stress: false
context:
  filler_tokens: [48, 128, 384]
  prompts: 12
  new_tokens: 16
overhead:
  batch_sizes: [1, 8]
  rounds: 9
  prompt_tokens: 16
  decode_steps: 4
