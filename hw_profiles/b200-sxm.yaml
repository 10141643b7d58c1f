format_version: 1
name: b200-sxm
memory_gb: 180
memory_bandwidth_gb_s: 7700
tflops: {bf16: 2250, fp8: 4500, fp4: 9000}
compute_capability: 10.0
link: {bandwidth_gb_s: 900}
calibration:
  weight_bandwidth_efficiency: 0.85
  matmul_efficiency: 0.615
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Blackwell, sm_100
  link: NVLink; NVIDIA aiconfigurator's system file
  weight_bandwidth_efficiency: 6,566 GB/s, measured on GEMMs of up to 8 tokens in aiconfigurator's tables
  matmul_efficiency: 0.77 of the 1798 TFLOP/s that its best GEMMs reach there; whole steps keep 0.73 on H200 and 0.81 on RTX PRO 6000
