# The plan's cheapest deployment. Run it: hwbed run winner.yaml
format_version: 1
study: serving
seed: 0
gpu:
  format_version: 1
  name: l40s (modified)
  memory_gb: 40.0
  memory_bandwidth_gb_s: 864.0
  tflops: {bf16: 362.0, fp8: 733.0}
  compute_capability: 8.9
  l2_cache_mb: 96.0
  link: {bandwidth_gb_s: 32.0}
  calibration:
    weight_bandwidth_efficiency: 0.83
    matmul_efficiency: 0.63
    fp8_efficiency: 0.414
    matmul_overlap: 0.808
    quantize_launch_us: 0.0785
    expert_efficiency: 1.0
    kv_bandwidth_efficiency: 0.819
    attention_efficiency: 0.521
    attention_launch_us: 9.26
    prefill_setup_keys: 196.0
    decode_setup_ns: 25.9
    link_latency_us: 5.34
    link_hop_us: 2.9
    link_efficiency: 0.508
    link_contention: 1.58
  eager: {}
  measured_on: l40s
  coverage: []
  held_out_errors:
    throughput: 0.0
    mean_ttft: 0.0
    mean_tpot: 0.0
    mean_e2el: 0.0
    p99_ttft: 0.0
    p99_tpot: 0.0
  fitted_to: []
model: qwen3-8b
stack: vllm-2025-12
replicas: 1
engine:
  max_num_seqs: 128
  max_num_batched_tokens: 512
  tensor_parallel_size: 1
  quantization: fp8
scheduler:
  name: mb
workload:
  requests: 50
  input_tokens: {fixed: 30}
  output_tokens: {fixed: 5}
  rate: 5.0
targets: {p99_ttft_ms: 900.0}
