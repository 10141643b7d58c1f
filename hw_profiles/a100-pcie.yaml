format_version: 2
name: a100-pcie
memory_gb: 80
driver_memory_mib: 81154
memory_bandwidth_gb_s: 1935
tflops: {bf16: 312}
compute_capability: 8.0
link: {bandwidth_gb_s: 32, gpus_per_node: 8, between_nodes_gb_s: 25}
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  driver_memory_mib: recalled, not checked; nvidia-smi's 81,920 MiB less the driver's reserve
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Ampere, sm_80
  link: PCIe 4, without a bridge; NVIDIA aiconfigurator's system file
