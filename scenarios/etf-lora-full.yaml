# etf-lora at the paper's scale, with a learning-rate sweep for each arm: 175 fine-tunings, sized for an 80 GB GPU.
# The model is gated. For GSM8K: --set data=train.jsonl --set held_out_data=test.jsonl
study: etf-lora
seed: 0
repeats: 5
model: meta-llama/Llama-3.1-8B
dtype: bfloat16
arms: [default, gaussian, frame, gaussian-unit, frame-unit, pissa, lora-ga, less-training]
rank: 8
alpha: 16
targets: [all]
learning_rates: [3e-6, 1.5e-5, 8e-5, 4e-4, 2e-3]   # Unit columns are 39 to 73 times the default's norm.
schedule: cosine
steps: 192   # one pass over what is left of GSM8K's training set
batch: 32
micro_batch: 4
prompt_tokens: 256
answer_tokens: 384
held_out: 1319
accuracy: true
accuracy_batch: 128
capture_layers: 14
