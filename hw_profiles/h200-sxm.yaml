format_version: 2
name: h200-sxm
memory_gb: 141.0
driver_memory_mib: 143167.0
memory_bandwidth_gb_s: 4800.0
tflops: {bf16: 989.0, fp8: 1978.0}
compute_capability: 9.0
link: {bandwidth_gb_s: 450.0, between_nodes_gb_s: 50.0}
calibration:
  weight_bandwidth_efficiency: 0.926
  matmul_efficiency: 0.829
  fp8_efficiency: 0.599
  matmul_overlap: 0.36
  matmul_launch_us: 4.22
  quantize_launch_us: 2.03
  expert_efficiency: 0.759
  expert_launch_us: 35.4
  sustained_clock: 0.787
  kv_bandwidth_efficiency: 0.951
  attention_efficiency: 0.655
  attention_launch_us: 11.9
  prefill_setup_keys: 569.0
  decode_setup_ns: 27.1
  mixed_tile_rows: 126.0
  mixed_setup_keys: 313.0
  mixed_padding_ns: 0.0003
  link_latency_us: 4.62
  link_hop_us: 0.218
  link_efficiency: 0.66
  link_contention: 0.0
  slowdowns:
    vllm-2025-12:
      dense.bf16.read: 1.0
      dense.bf16.rate: 1.0
      dense.bf16.launch: 1.0
      attention.grouped.read: 1.0
      attention.grouped.rate: 1.0
      attention.grouped.launch: 1.0
      norms.launch: 1.0
      norms.bytes: 1.0
      sampler.bytes: 1.0
      launches.piecewise: 1.0
  stack: vllm-2025-12
  step_overhead_ms: 1.15
  request_overhead_us: 4.03
  eager_layer_us: 286.0
  compiled_layer_us: 250.0
  front_request_ms: 1.5
  front_token_us: 2.0
  front_latency_ms: 8.0
measured_on: h200-sxm
coverage:
- active_parameters_b: [4.02, 8.19]
  context_tokens: 8192
  decodes: 4096
  stack: vllm-2025-12
  holds_for: c6faa0c7cdb9
  cost_version: 2
held_out_errors:
  throughput: 0.05
  mean_ttft: 0.05
  mean_tpot: 0.05
  mean_e2el: 0.05
  p99_ttft: 0.05
  p99_tpot: 0.05
fitted_to:
- 1582cf494bba
- 381c61fa173d
- 9307f63082b8
- b064ecc1c9ca
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  driver_memory_mib: nvidia-smi's 143,771 MiB (read on a card), less a reserve that is recalled, not checked
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Hopper, sm_90
  link: NVLink; NVIDIA aiconfigurator's system file
  calibration: fitted by `hwbed calibrate` to gemm.parquet, context_attention.parquet, generation_attention.parquet, moe.parquet, all_reduce.csv, step_grid_qwen3_4b.csv, H200_MB_in512_out512_B10240_N512.csv, H200_MB_in1024_out128_B10240_N512.csv, H200_EB_in1024_out128_B10240_N512.csv
