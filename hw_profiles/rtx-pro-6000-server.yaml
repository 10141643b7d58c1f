format_version: 1
name: rtx-pro-6000-server
memory_gb: 96
memory_bandwidth_gb_s: 1597
tflops: {bf16: 468, fp8: 936, fp4: 1871}
compute_capability: 12.0
link: {bandwidth_gb_s: 64}
calibration:
  weight_bandwidth_efficiency: 0.935
  kv_bandwidth_efficiency: 0.945
  matmul_efficiency: 0.76
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  memory_bandwidth_gb_s: third-party specification pages; the 1,792 often quoted is the Workstation Edition's
  tflops: an estimate, the Workstation Edition's rates scaled by clock
  compute_capability: Blackwell, sm_120
  link: PCIe 5; NVIDIA aiconfigurator's system file
  weight_bandwidth_efficiency: 1,494 GB/s, measured on GEMMs of up to 8 tokens in aiconfigurator's tables
  matmul_efficiency: 39.6 µs per prefill token of Qwen3-8B, fitted to the EB authors' vLLM step traces
  kv_bandwidth_efficiency: 1.51 TB/s, fitted to the same traces
