format_version: 2
base: h100-sxm
name: h100-nvl
memory_gb: 94
driver_memory_mib: 95325
memory_bandwidth_gb_s: 3900
tflops: {bf16: 835, fp8: 1671}
compute_capability: 9.0
link: {bandwidth_gb_s: 300, gpus_per_node: 2, between_nodes_gb_s: 50}
sources:
  memory_gb: NVIDIA's datasheet, recalled, not checked
  driver_memory_mib: recalled, not checked; nvidia-smi's 95,830 MiB less the driver's reserve
  memory_bandwidth_gb_s: NVIDIA's datasheet, recalled, not checked
  tflops: NVIDIA's datasheet, recalled, not checked
  compute_capability: Hopper, sm_90
  link: an NVLink bridge joins two cards, and PCIe 5 or the network the pairs; recalled, not checked
