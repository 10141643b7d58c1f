# Does the Fatigue Index find degenerate text better than entropy alone?
# For your own: --set model=FOLDER_OR_ID --set questions=FILE --set text=FILE
study: fatigue-index
seed: 0
repeats: 7
model: distilbert/distilgpt2
prompts: 20
new_tokens: 48
calibration_windows: 24
batch_size: 48
# The paper's stress tests and the monitor's timing are off. fatigue-index-full has them.
formats: []
context:
  filler_tokens: []
overhead:
  batch_sizes: []
