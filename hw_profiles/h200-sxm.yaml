format_version: 1
name: h200-sxm
memory_gb: 141
memory_bandwidth_gb_s: 4800
tflops: {bf16: 989, fp8: 1978}
compute_capability: 9.0
link: {bandwidth_gb_s: 450}
calibration:
  weight_bandwidth_efficiency: 0.82
  kv_bandwidth_efficiency: 0.92
  matmul_efficiency: 0.615
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Hopper, sm_90
  link: NVLink; NVIDIA aiconfigurator's system file
  weight_bandwidth_efficiency: 3,929 GB/s, measured on GEMMs of up to 8 tokens in aiconfigurator's tables
  matmul_efficiency: 23.2 µs per prefill token of Qwen3-8B, fitted to the EB authors' vLLM step traces
  kv_bandwidth_efficiency: 4.41 TB/s, fitted to the same traces
