format_version: 2
name: a10
memory_gb: 24
driver_memory_mib: 22590
memory_bandwidth_gb_s: 600
tflops: {bf16: 125}
compute_capability: 8.6
link: {bandwidth_gb_s: 32}
sources:
  memory_gb: NVIDIA's datasheet, recalled, not checked
  driver_memory_mib: recalled, not checked; nvidia-smi's 23,028 MiB less the driver's reserve
  memory_bandwidth_gb_s: NVIDIA's datasheet, recalled, not checked
  tflops: NVIDIA's datasheet, recalled, not checked; AWS's A10G is another card, of 70 TFLOP/s
  compute_capability: Ampere, sm_86
  link: PCIe 4; recalled, not checked
