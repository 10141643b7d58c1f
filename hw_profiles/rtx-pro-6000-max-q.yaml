format_version: 2
base: rtx-pro-6000-server
name: rtx-pro-6000-max-q
memory_gb: 96
driver_memory_mib: 97250
memory_bandwidth_gb_s: 1792
tflops: {bf16: 438.9, fp8: 877.9, fp4: 1755.7}
compute_capability: 12.0
link: {bandwidth_gb_s: 64}
sources:
  memory_gb: NVIDIA's RTX PRO Blackwell whitepaper, recalled, not checked
  driver_memory_mib: taken to be the Server Edition's
  memory_bandwidth_gb_s: NVIDIA's RTX PRO Blackwell whitepaper, recalled, not checked
  tflops: NVIDIA's RTX PRO Blackwell whitepaper, recalled, not checked
  compute_capability: Blackwell, sm_120
  link: PCIe 5, recalled, not checked; the network is the Server Edition's
