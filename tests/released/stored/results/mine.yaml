format_version: 1
study: serving
seed: 3
gpu: l40s
model: qwen3-0.6b
engine: {max_num_seqs: 8}
scheduler: eb
workload: {requests: 40, input_tokens: {uniform: [20, 90]}, output_tokens: 8, rate: 5}
