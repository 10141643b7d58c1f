# Does starting LoRA from a tight frame help, beyond what its scale explains? It needs torch, transformers and peft.
# On your own questions and answers, or texts: --set data=FILE
study: etf-lora
seed: 0
repeats: 3
model: distilbert/distilgpt2
arms: [default, gaussian, frame, gaussian-unit, frame-unit]   # also pissa and lora-ga
rank: 8
alpha: 16
learning_rates: [3e-4]   # Give several, and each arm is judged at its own best.
steps: 12
batch: 2
held_out: 16
