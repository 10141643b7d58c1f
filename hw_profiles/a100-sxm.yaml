format_version: 1
name: a100-sxm
memory_gb: 80
memory_bandwidth_gb_s: 2039
tflops: {bf16: 312}
compute_capability: 8.0
link: {bandwidth_gb_s: 300}
calibration:
  weight_bandwidth_efficiency: 0.81
  matmul_efficiency: 0.71
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Ampere, sm_80
  link: NVLink; NVIDIA aiconfigurator's system file
  weight_bandwidth_efficiency: 1,650 GB/s, measured on GEMMs of up to 8 tokens in aiconfigurator's tables
  matmul_efficiency: 0.77 of the 289 TFLOP/s that its best GEMMs reach there; whole steps keep 0.73 on H200 and 0.81 on RTX PRO 6000
