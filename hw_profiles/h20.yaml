format_version: 2
name: h20
memory_gb: 96
driver_memory_mib: 97280
memory_bandwidth_gb_s: 4000
tflops: {bf16: 148, fp8: 296}
compute_capability: 9.0
l2_cache_mb: 60
link: {bandwidth_gb_s: 450, gpus_per_node: 8, between_nodes_gb_s: 50}
sources:
  memory_gb: recalled, not checked
  driver_memory_mib: recalled, not checked; nvidia-smi's 97,871 MiB less the driver's reserve
  memory_bandwidth_gb_s: recalled, not checked
  tflops: recalled, not checked
  compute_capability: Hopper, sm_90
  l2_cache_mb: recalled, not checked
  link: NVLink 4; recalled, not checked
