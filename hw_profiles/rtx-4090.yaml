format_version: 2
name: rtx-4090
memory_gb: 24
driver_memory_mib: 24084
memory_bandwidth_gb_s: 1008
tflops: {bf16: 165.2, fp8: 330.3}
compute_capability: 8.9
link: {bandwidth_gb_s: 32}
sources:
  memory_gb: recalled, not checked
  driver_memory_mib: recalled, not checked; nvidia-smi's 24,564 MiB less the driver's reserve
  memory_bandwidth_gb_s: recalled, not checked
  tflops: with FP32 accumulation; BF16 from NVIDIA's Ada whitepaper, as public repositories quote it; FP8 recalled, not checked
  compute_capability: Ada, sm_89
  link: PCIe 4; recalled, not checked
