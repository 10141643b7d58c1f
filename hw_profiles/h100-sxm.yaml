format_version: 1
name: h100-sxm
memory_gb: 80
memory_bandwidth_gb_s: 3350
tflops: {bf16: 989, fp8: 1978}
compute_capability: 9.0
link: {bandwidth_gb_s: 450}
calibration:
  weight_bandwidth_efficiency: 0.85
  matmul_efficiency: 0.615
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Hopper, sm_90
  link: NVLink; NVIDIA aiconfigurator's system file
  weight_bandwidth_efficiency: 2,848 GB/s, measured on GEMMs of up to 8 tokens in aiconfigurator's tables
  matmul_efficiency: carried over from h200-sxm, which has the same cores
