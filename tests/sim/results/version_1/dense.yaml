format_version: 1
name: h100-sxm-calibrated
memory_gb: 80.0
memory_bandwidth_gb_s: 3350.0
tflops: {bf16: 989.0, fp8: 1978.0}
compute_capability: 9.0
link: {bandwidth_gb_s: 450.0}
calibration:
  weight_bandwidth_efficiency: 0.881
  matmul_efficiency: 0.919
  fp8_efficiency: 0.545
  matmul_overlap: 0.724
  matmul_launch_us: 3.82
  quantize_launch_us: 2.23
  expert_efficiency: 0.81
  expert_launch_us: 31.9
  kv_bandwidth_efficiency: 0.913
  attention_efficiency: 0.74
  attention_launch_us: 9.84
  prefill_setup_keys: 433.0
  decode_setup_ns: 25.5
  link_latency_us: 4.47
  link_hop_us: 0.279
  link_efficiency: 0.631
  link_contention: 0.0
  stack: vllm-2025-12
  step_overhead_ms: 1.2
  request_overhead_us: 7.13
measured_on: h100-sxm-calibrated
coverage:
- active_parameters_b: [8.03, 8.03]
  context_tokens: 4096
  decodes: 128
  stack: vllm-2025-12
  holds_for: f3000b0f5c88
held_out_errors:
  throughput: 0.034
  mean_ttft: 0.029
  mean_tpot: 0.034
  mean_e2el: 0.034
  p99_ttft: 0.029
  p99_tpot: 0.034
fitted_to:
- 14ebfbb342ac
- 16bef6e9ac61
- 570645f6d156
- 7c00b254c0ed
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Hopper, sm_90
  link: NVLink; NVIDIA aiconfigurator's system file
  calibration: fitted by `hwbed calibrate` to dense.jsonl, starting from h100-sxm's constants
