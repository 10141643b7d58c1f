format_version: 2
base: h200-sxm
name: h200-nvl
memory_gb: 141
driver_memory_mib: 143167
memory_bandwidth_gb_s: 4800
tflops: {bf16: 835, fp8: 1671}
compute_capability: 9.0
link: {bandwidth_gb_s: 450, gpus_per_node: 4, between_nodes_gb_s: 50}
sources:
  memory_gb: NVIDIA's datasheet, recalled, not checked
  driver_memory_mib: recalled, not checked; nvidia-smi's 143,771 MiB less the driver's reserve
  memory_bandwidth_gb_s: NVIDIA's datasheet, recalled, not checked
  tflops: NVIDIA's datasheet, recalled, not checked
  compute_capability: Hopper, sm_90
  link: an NVLink bridge joins four cards, and PCIe 5 or the network the groups; recalled, not checked
