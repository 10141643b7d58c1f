format_version: 2
base: rtx-pro-6000-server
name: rtx-pro-6000-workstation
memory_gb: 96
driver_memory_mib: 97250
memory_bandwidth_gb_s: 1792
tflops: {bf16: 503.8, fp8: 1008, fp4: 2015}
compute_capability: 12.0
link: {bandwidth_gb_s: 64}
sources:
  memory_gb: third-party specification pages
  driver_memory_mib: taken to be the Server Edition's
  memory_bandwidth_gb_s: third-party specification pages
  tflops: BF16 from third-party specification pages; FP8 and FP4 by doubling
  compute_capability: Blackwell, sm_120
  link: PCIe 5; third-party specification pages; the network is the Server Edition's
