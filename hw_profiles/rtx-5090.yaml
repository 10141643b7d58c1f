format_version: 2
name: rtx-5090
memory_gb: 32
driver_memory_mib: 32110
memory_bandwidth_gb_s: 1792
tflops: {bf16: 209.5, fp8: 419, fp4: 1676}
compute_capability: 12.0
link: {bandwidth_gb_s: 64}
sources:
  memory_gb: NVIDIA's RTX Blackwell whitepaper, as public repositories quote it
  driver_memory_mib: recalled, not checked; nvidia-smi's 32,607 MiB less the driver's reserve
  memory_bandwidth_gb_s: NVIDIA's RTX Blackwell whitepaper, as public repositories quote it
  tflops: NVIDIA's RTX Blackwell whitepaper, as public repositories quote it; with FP32 accumulation, which halves BF16 and FP8
  compute_capability: Blackwell, sm_120
  link: PCIe 5; recalled, not checked
