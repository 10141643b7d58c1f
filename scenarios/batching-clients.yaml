# MB, EB and EB+ on two GPUs as clients are added.
study: serving
seed: 0
model: qwen3-8b
stack: vllm-2025-12
engine:
  max_num_seqs: 2048
  max_num_batched_tokens: 18432
workload:
  requests: 4000
  input_tokens: 520
  output_tokens: {uniform: [192, 320]}
sweep:
  gpu: [h200-sxm, rtx-pro-6000-server]
  workload.concurrency: [32, 128, 512, 2048]
  scheduler: [mb, eb, eb+]
