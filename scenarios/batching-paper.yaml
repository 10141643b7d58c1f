# Do the EB paper's findings reproduce? Each is a claim beside its published figure.
study: batching-paper
seed: 0
repeats: 3
stack: vllm-2025-12
