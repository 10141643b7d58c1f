# The Fatigue Index at the paper's scale, for a GPU of 40 GB: OPT-2.7B, and 27,405 replies to score.
# For SQuAD: --set questions=FILE --set text=FILE. The paper's HotpotQA and TriviaQA must first be flattened
# to a table of question, answer and context.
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
