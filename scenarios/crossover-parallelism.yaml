# Tensor, pipeline or expert parallelism on eight GPUs: which wins at each link speed?
study: compare
seed: 0
gpu: h200-sxm
model: qwen3-235b-a22b
workload:
  requests: 3000
  input_tokens: {uniform: [256, 768]}
  output_tokens: {uniform: [128, 384]}
options:
  tensor:
    engine: {tensor_parallel_size: 8}
  pipeline:
    engine: {pipeline_parallel_size: 8}
  expert:
    engine: {data_parallel_size: 8, enable_expert_parallel: true}
axis:
  key: gpu.link.bandwidth_gb_s   # each way: PCIe 4 has 32, PCIe 5 has 64, and the H200's NVLink 450
  values: [8, 16, 32, 64, 128, 256, 450, 900]
metric: output_throughput
sweep:
  workload.concurrency: [32, 1024]
