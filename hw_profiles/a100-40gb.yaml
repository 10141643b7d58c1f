format_version: 2
name: a100-40gb
memory_gb: 40
driver_memory_mib: 40442
memory_bandwidth_gb_s: 1555
tflops: {bf16: 312}
compute_capability: 8.0
link: {bandwidth_gb_s: 300, gpus_per_node: 8, between_nodes_gb_s: 25}
sources:
  memory_gb: NVIDIA's datasheet for the SXM edition, recalled, not checked
  driver_memory_mib: recalled, not checked; nvidia-smi's 40,960 MiB less the driver's reserve
  memory_bandwidth_gb_s: NVIDIA's datasheet for the SXM edition, recalled, not checked
  tflops: NVIDIA's datasheet for the SXM edition, recalled, not checked
  compute_capability: Ampere, sm_80
  link: NVLink 3; taken to be the 80 GB edition's
