format_version: 2
name: h100-sxm
memory_gb: 80.0
driver_memory_mib: 81090.0
memory_bandwidth_gb_s: 3350.0
tflops: {bf16: 989.0, fp8: 1978.0}
compute_capability: 9.0
link: {bandwidth_gb_s: 450.0, between_nodes_gb_s: 50.0}
calibration:
  weight_bandwidth_efficiency: 0.881
  matmul_efficiency: 0.805
  fp8_efficiency: 0.545
  matmul_overlap: 0.725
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
measured_on: h100-sxm
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  driver_memory_mib: nvidia-smi's 81,559 MiB (read on a card), less a reserve that is recalled, not checked
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Hopper, sm_90
  link: NVLink; NVIDIA aiconfigurator's system file
  calibration: fitted by `hwbed calibrate` to gemm.parquet, context_attention.parquet, generation_attention.parquet, moe.parquet, all_reduce.csv
