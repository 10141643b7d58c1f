format_version: 2
name: a100-sxm
memory_gb: 80.0
driver_memory_mib: 81154.0
memory_bandwidth_gb_s: 2039.0
tflops: {bf16: 312.0}
compute_capability: 8.0
link: {bandwidth_gb_s: 300.0, between_nodes_gb_s: 25.0}
calibration:
  weight_bandwidth_efficiency: 0.73
  matmul_efficiency: 0.825
  matmul_overlap: 0.604
  matmul_launch_us: 5.22
  expert_efficiency: 0.502
  expert_launch_us: 15.9
  kv_bandwidth_efficiency: 0.752
  attention_efficiency: 0.551
  attention_launch_us: 15.2
  prefill_setup_keys: 232.0
  decode_setup_ns: 37.5
  mixed_tile_rows: 55.8
  link_latency_us: 5.01
  link_hop_us: 0.601
  link_efficiency: 0.561
  link_contention: 0.0
measured_on: a100-sxm
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  driver_memory_mib: recalled, not checked; nvidia-smi's 81,920 MiB less the driver's reserve
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Ampere, sm_80
  link: NVLink; NVIDIA aiconfigurator's system file
  calibration: fitted by `hwbed calibrate` to gemm.parquet, context_attention.parquet, generation_attention.parquet, moe.parquet, all_reduce.csv
