format_version: 2
name: mi355x
memory_gb: 288
driver_memory_mib: 294896
memory_bandwidth_gb_s: 8000
tflops: {bf16: 2516, fp8: 5033, fp4: 10066}
architecture: cdna4
link: {bandwidth_gb_s: 576, gpus_per_node: 8, between_nodes_gb_s: 50}
sources:
  memory_gb: InferenceX's table of GPU specifications
  driver_memory_mib: what ROCm reports, recalled, not checked
  memory_bandwidth_gb_s: InferenceX's table of GPU specifications
  tflops: InferenceX's table of GPU specifications
  architecture: gfx950
  link: Infinity Fabric, over seven links; InferenceX's table of GPU specifications
