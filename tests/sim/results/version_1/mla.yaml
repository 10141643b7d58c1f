format_version: 1
name: b200-sxm-calibrated
memory_gb: 180.0
memory_bandwidth_gb_s: 7700.0
tflops: {bf16: 2250.0, fp8: 4500.0, fp4: 9000.0}
compute_capability: 10.0
link: {bandwidth_gb_s: 900.0}
calibration:
  weight_bandwidth_efficiency: 0.759
  matmul_efficiency: 0.736
  fp8_efficiency: 0.523
  fp4_efficiency: 0.467
  matmul_overlap: 0.647
  matmul_launch_us: 3.39
  quantize_launch_us: 4.04
  expert_efficiency: 0.484
  expert_launch_us: 36.1
  kv_bandwidth_efficiency: 0.944
  attention_efficiency: 0.606
  attention_launch_us: 7.49
  prefill_setup_keys: 517.0
  decode_setup_ns: 9.19
  link_latency_us: 7.78
  link_hop_us: 0.28
  link_efficiency: 0.51
  link_contention: 0.0
  stack: vllm-2025-12
  step_overhead_ms: 1.7
measured_on: b200-sxm-calibrated
coverage:
- active_parameters_b: [37.6, 37.6]
  context_tokens: 4096
  decodes: 128
  gpus: 8
  features:
  - mla
  - moe
  - quantized
  stack: vllm-2025-12
  holds_for: 2a1fade7c9eb
held_out_errors:
  throughput: 0.026
  mean_ttft: 0.009
  mean_tpot: 0.026
  mean_e2el: 0.026
  p99_ttft: 0.009
  p99_tpot: 0.026
fitted_to:
- 07d5896a93be
- 8d20f75b8825
- bcaec31a6124
- d96a2231779a
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Blackwell, sm_100
  link: NVLink; NVIDIA aiconfigurator's system file
  calibration: fitted by `hwbed calibrate` to mla.jsonl, starting from b200-sxm's constants
