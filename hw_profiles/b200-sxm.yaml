format_version: 2
name: b200-sxm
memory_gb: 180.0
driver_memory_mib: 182632.0
memory_bandwidth_gb_s: 7700.0
tflops: {bf16: 2250.0, fp8: 4500.0, fp4: 9000.0}
compute_capability: 10.0
link: {bandwidth_gb_s: 900.0, between_nodes_gb_s: 100.0}
calibration:
  weight_bandwidth_efficiency: 0.758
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
measured_on: b200-sxm
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  driver_memory_mib: recalled, not checked; nvidia-smi's 183,359 MiB less the driver's reserve
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Blackwell, sm_100
  link: NVLink; NVIDIA aiconfigurator's system file
  calibration: fitted by `hwbed calibrate` to gemm.parquet, context_attention.parquet, generation_attention.parquet, moe.parquet, all_reduce.csv
