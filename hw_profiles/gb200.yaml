format_version: 2
base: b200-sxm
name: gb200
memory_gb: 186
driver_memory_mib: 188416
memory_bandwidth_gb_s: 8000
tflops: {bf16: 2500, fp8: 5000, fp4: 10000}
compute_capability: 10.0
link: {bandwidth_gb_s: 900, gpus_per_node: 72, between_nodes_gb_s: 100}
sources:
  memory_gb: NVIDIA's datasheet, recalled, not checked
  driver_memory_mib: nvidia-smi's 189,471 MiB (NVIDIA aiconfigurator's system file), less a reserve that is recalled, not checked
  memory_bandwidth_gb_s: NVIDIA aiconfigurator's system file
  tflops: NVIDIA aiconfigurator's system file
  compute_capability: Blackwell, sm_100
  link: NVLink 5 across a rack of 72; NVIDIA aiconfigurator's system file
