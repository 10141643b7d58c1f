# At what load does speculative decoding stop paying, by acceptance length and GPU?
study: compare
seed: 0
model: qwen3-8b
workload:
  requests: 3000
  input_tokens: {uniform: [256, 768]}
  output_tokens: {uniform: [128, 384]}
options:
  plain: {}
  speculation:
    engine:
      speculative_config: {method: eagle3, num_speculative_tokens: 3}
axis:
  key: workload.concurrency
  values: [4, 8, 16, 32, 64, 128, 256, 512, 1024]
metric: output_throughput
sweep:
  gpu: [h200-sxm, b200-sxm]
  # The mean tokens that a step gives a request, of at most 4.
  options.speculation.engine.speculative_config.acceptance_length: [1.5, 2, 3]
