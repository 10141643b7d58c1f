format_version: 2
base: h100-sxm
name: gh200
memory_gb: 96
driver_memory_mib: 96768
memory_bandwidth_gb_s: 4000
tflops: {bf16: 989, fp8: 1978}
compute_capability: 9.0
link: {bandwidth_gb_s: 450, gpus_per_node: 1, between_nodes_gb_s: 50}
sources:
  memory_gb: the accelerator tables of stas00/ml-engineering, for the HBM3 edition
  driver_memory_mib: recalled, not checked; nvidia-smi's 97,871 MiB less the driver's reserve
  memory_bandwidth_gb_s: the accelerator tables of stas00/ml-engineering, for the HBM3 edition
  tflops: taken to be the H100 SXM's
  compute_capability: Hopper, sm_90
  link: one GPU a host, with a network of 400 Gb/s; recalled, not checked
