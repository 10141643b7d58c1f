# Does LoRA fine-tune better from a tight frame than from a random start? It needs torch, transformers and peft.
# On your own questions and answers, or texts: --set data=FILE
study: etf-lora
seed: 0
repeats: 6
model: distilbert/distilgpt2
arms: [default, frame, less-training]   # The last is the control. Also gaussian, gaussian-unit, frame-unit, pissa and lora-ga.
rank: 8
alpha: 16
targets: [all]
top_layers: 2         # These two keep a CPU's run short. On a GPU, set them to null and all.
vocabulary: answers
learning_rates: [6e-3]   # From a pilot on this model. For another, give several: each arm is judged at its best.
schedule: cosine
steps: 64
batch: 3
held_out: 48
capture_layers: 2
