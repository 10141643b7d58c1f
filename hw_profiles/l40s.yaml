format_version: 2
name: l40s
memory_gb: 48.0
driver_memory_mib: 45460.0
memory_bandwidth_gb_s: 864.0
tflops: {bf16: 362.0, fp8: 733.0}
compute_capability: 8.9
l2_cache_mb: 96.0
link: {bandwidth_gb_s: 32.0, between_nodes_gb_s: 50.0}
calibration:
  weight_bandwidth_efficiency: 0.83
  matmul_efficiency: 0.63
  fp8_efficiency: 0.414
  matmul_overlap: 0.808
  quantize_launch_us: 0.0811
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
measured_on: l40s
sources:
  memory_gb: third-party specification pages
  driver_memory_mib: nvidia-smi's 46,068 MiB (NVIDIA aiconfigurator's system file), less a reserve that is recalled, not checked
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Ada, sm_89
  l2_cache_mb: the chip's known size, not checked against a datasheet; attention in aiconfigurator's tables outruns memory below it
  link: PCIe 4; NVIDIA aiconfigurator's system file
  calibration: fitted by `hwbed calibrate` to gemm.parquet, context_attention.parquet, generation_attention.parquet, moe.parquet, all_reduce.csv
