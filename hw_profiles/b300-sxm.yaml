format_version: 2
base: b200-sxm
name: b300-sxm
memory_gb: 270
driver_memory_mib: 274114
memory_bandwidth_gb_s: 7750
tflops: {bf16: 2250, fp8: 4500, fp4: 14000}
compute_capability: 10.3
link: {bandwidth_gb_s: 900, gpus_per_node: 8, between_nodes_gb_s: 100}
sources:
  memory_gb: NVIDIA's datasheet, recalled, not checked; also sold as 288 GB, in decimal units
  driver_memory_mib: nvidia-smi's 275,040 MiB (NVIDIA aiconfigurator's system file), less a reserve that is recalled, not checked
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Blackwell Ultra, sm_103
  link: NVLink 5; NVIDIA aiconfigurator's system file
