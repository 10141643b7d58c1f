format_version: 2
name: l4
memory_gb: 24
driver_memory_mib: 22563
memory_bandwidth_gb_s: 300
tflops: {bf16: 121, fp8: 242}
compute_capability: 8.9
l2_cache_mb: 48
link: {bandwidth_gb_s: 32, gpus_per_node: 8, between_nodes_gb_s: 25}
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  driver_memory_mib: recalled, not checked; nvidia-smi's 23,034 MiB less the driver's reserve
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Ada, sm_89
  l2_cache_mb: recalled, not checked
  link: PCIe 4; NVIDIA aiconfigurator's system file
