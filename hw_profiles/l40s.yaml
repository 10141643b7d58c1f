format_version: 1
name: l40s
memory_gb: 48
memory_bandwidth_gb_s: 864
tflops: {bf16: 362, fp8: 733}
compute_capability: 8.9
link: {bandwidth_gb_s: 32}
calibration:
  weight_bandwidth_efficiency: 0.83
  matmul_efficiency: 0.57
sources:
  memory_gb: third-party specification pages
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Ada, sm_89
  link: PCIe 4; NVIDIA aiconfigurator's system file
  weight_bandwidth_efficiency: 720 GB/s, measured on GEMMs of up to 8 tokens in aiconfigurator's tables
  matmul_efficiency: 0.77 of the 268 TFLOP/s that its best GEMMs reach there; whole steps keep 0.73 on H200 and 0.81 on RTX PRO 6000
