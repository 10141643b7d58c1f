format_version: 1
name: l40s-calibrated
memory_gb: 48.0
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
  link_efficiency: 0.472
  link_contention: 1.58
  stack: vllm-2025-12
  step_overhead_ms: 2.2
measured_on: l40s-calibrated
coverage:
- active_parameters_b: [8.03, 8.03]
  context_tokens: 4096
  decodes: 128
  gpus: 2
  stack: vllm-2025-12
  holds_for: 3b07f71f87ba
held_out_errors:
  throughput: 0.006
  mean_ttft: 0.009
  mean_tpot: 0.006
  mean_e2el: 0.006
  p99_ttft: 0.009
  p99_tpot: 0.006
fitted_to:
- 21fa63f7b771
- 23a9e05d2deb
- 8a68031fe5e4
- aa8a36bd0035
sources:
  memory_gb: third-party specification pages
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Ada, sm_89
  l2_cache_mb: the chip's known size, not checked against a datasheet; attention in aiconfigurator's tables outruns memory below it
  link: PCIe 4; NVIDIA aiconfigurator's system file
  calibration: fitted by `hwbed calibrate` to tp2-pcie.jsonl, starting from l40s's constants
