format_version: 2
name: mi325x
memory_gb: 256
driver_memory_mib: 262128
memory_bandwidth_gb_s: 6000
tflops: {bf16: 1307, fp8: 2615}
architecture: cdna3
link: {bandwidth_gb_s: 448, gpus_per_node: 8, between_nodes_gb_s: 50}
sources:
  memory_gb: InferenceX's table of GPU specifications
  driver_memory_mib: what ROCm reports, recalled, not checked
  memory_bandwidth_gb_s: InferenceX's table of GPU specifications
  tflops: InferenceX's table of GPU specifications
  architecture: gfx942
  link: Infinity Fabric, 64 GB/s to each of seven; InferenceX's table of GPU specifications
