format_version: 1
name: h100-sxm-calibrated
memory_gb: 80.0
memory_bandwidth_gb_s: 3350.0
tflops: {bf16: 989.0, fp8: 1978.0}
compute_capability: 9.0
link: {bandwidth_gb_s: 450.0}
calibration:
  weight_bandwidth_efficiency: 0.873
  matmul_efficiency: 0.935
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
  step_overhead_ms: 1.16
measured_on: h100-sxm-calibrated
coverage:
- active_parameters_b: [3.35, 3.35]
  context_tokens: 4096
  decodes: 128
  features:
  - moe
  stack: vllm-2025-12
  holds_for: 39a20e71b84b
held_out_errors:
  throughput: 0.019
  mean_ttft: 0.028
  mean_tpot: 0.018
  mean_e2el: 0.019
  p99_ttft: 0.028
  p99_tpot: 0.018
fitted_to:
- 2136e6c359f1
- 7caec0d4ef37
- a0a6b4820479
- d130a186b931
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Hopper, sm_90
  link: NVLink; NVIDIA aiconfigurator's system file
  calibration: fitted by `hwbed calibrate` to moe.jsonl, starting from h100-sxm's constants
