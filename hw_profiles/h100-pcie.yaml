format_version: 2
name: h100-pcie
memory_gb: 80
driver_memory_mib: 81090
memory_bandwidth_gb_s: 2000
tflops: {bf16: 756.5, fp8: 1513}
compute_capability: 9.0
link: {bandwidth_gb_s: 64, gpus_per_node: 8, between_nodes_gb_s: 50}
sources:
  memory_gb: NVIDIA aiconfigurator's system file
  driver_memory_mib: recalled, not checked; nvidia-smi's 81,559 MiB less the driver's reserve
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Hopper, sm_90
  link: PCIe 5, without a bridge; NVIDIA aiconfigurator's system file
