format_version: 2
name: rtx-pro-6000-server
memory_gb: 96.0
driver_memory_mib: 97250.0
memory_bandwidth_gb_s: 1597.0
tflops: {bf16: 468.0, fp8: 936.0, fp4: 1871.0}
compute_capability: 12.0
l2_cache_mb: 128.0
link: {bandwidth_gb_s: 64.0, between_nodes_gb_s: 50.0}
calibration:
  weight_bandwidth_efficiency: 0.963
  matmul_efficiency: 0.853
  fp8_efficiency: 0.674
  fp4_efficiency: 0.635
  matmul_overlap: 0.711
  matmul_launch_us: 4.69
  quantize_launch_us: 13.0
  small_kernel_us: 2.7
  expert_efficiency: 0.999
  expert_launch_us: 11.3
  sustained_clock: 0.962
  kv_bandwidth_efficiency: 0.897
  attention_efficiency: 0.53
  attention_launch_us: 10.2
  prefill_setup_keys: 179.0
  decode_setup_ns: 22.2
  uneven_context_cost: 0.0617
  mixed_tile_rows: 65.8
  mixed_setup_keys: 127.0
  mixed_padding_ns: 0.0327
  resident_tiles: 153.0
  link_latency_us: 4.52
  link_hop_us: 4.48
  link_efficiency: 0.577
  link_contention: 0.416
  slowdowns:
    vllm-0.19:
      dense.bf16.read: 1.0
      dense.bf16.rate: 1.0
      dense.bf16.launch: 1.0
      attention.grouped.read: 1.0
      attention.grouped.rate: 1.0
      attention.grouped.launch: 1.0
      norms.launch: 1.0
      norms.bytes: 1.0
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
  step_overhead_ms: 2.16
  request_overhead_us: 8.03
  eager_layer_us: 280.0
  compiled_layer_us: 250.0
  front_request_ms: 1.5
  front_token_us: 2.0
  front_latency_ms: 8.0
measured_on: rtx-pro-6000-server
coverage:
- active_parameters_b: [3.35, 32.8]
  context_tokens: 32768
  decodes: 256
  stack: vllm-0.19
  holds_for: 5a7cb57bd464
  cost_version: 2
- active_parameters_b: [4.02, 8.19]
  context_tokens: 4096
  decodes: 4096
  stack: vllm-2025-12
  holds_for: 507e7a8e86b4
  cost_version: 2
held_out_errors:
  throughput: 0.043
  mean_ttft: 0.043
  mean_tpot: 0.043
  mean_e2el: 0.043
  p99_ttft: 0.043
  p99_tpot: 0.043
fitted_to:
- 13a64161fc14
- 348b120074c7
- 584f0d04452e
- 8043ecf6786d
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  driver_memory_mib: nvidia-smi's 97,887 MiB (NVIDIA aiconfigurator's system file), less a reserve that is recalled, not checked
  memory_bandwidth_gb_s: third-party specification pages; the 1,792 often quoted is the Workstation Edition's
  tflops: an estimate, the Workstation Edition's rates scaled by clock
  compute_capability: Blackwell, sm_120
  l2_cache_mb: the chip's known size, not checked against a datasheet; attention in aiconfigurator's tables outruns memory below it
  link: PCIe 5; NVIDIA aiconfigurator's system file
  calibration: fitted by `hwbed calibrate` to gemm.parquet, context_attention.parquet, generation_attention.parquet, moe.parquet, all_reduce.csv, step_grid_qwen3_4b.csv, RTXPRO6000_MB_in512_out512_B10240_N512.csv, RTXPRO6000_MB_in1024_out128_B10240_N512.csv, RTXPRO6000_EB_in1024_out128_B10240_N512.csv, attention.csv, dense.csv, per_sequence.csv, skew.csv, moe.csv
