format_version: 2
base: b200-sxm
name: gb300
memory_gb: 279
driver_memory_mib: 283136
memory_bandwidth_gb_s: 8000
tflops: {bf16: 2500, fp8: 5000, fp4: 15000}
compute_capability: 10.3
link: {bandwidth_gb_s: 900, gpus_per_node: 72, between_nodes_gb_s: 100}
sources:
  memory_gb: NVIDIA's datasheet, recalled, not checked; also sold as 288 GB, in decimal units
  driver_memory_mib: nvidia-smi's 284,208 MiB (NVIDIA aiconfigurator's system file), less a reserve that is recalled, not checked
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Blackwell Ultra, sm_103
  link: NVLink 5 across a rack of 72; NVIDIA aiconfigurator's system file
