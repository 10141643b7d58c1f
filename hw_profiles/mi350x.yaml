format_version: 2
name: mi350x
memory_gb: 288
driver_memory_mib: 294896
memory_bandwidth_gb_s: 8000
tflops: {bf16: 2300, fp8: 4600, fp4: 9200}
architecture: cdna4
link: {bandwidth_gb_s: 576, gpus_per_node: 8}
sources:
  memory_gb: AMD's datasheet, recalled, not checked
  driver_memory_mib: what ROCm reports, recalled, not checked
  memory_bandwidth_gb_s: AMD's datasheet, recalled, not checked
  tflops: AMD's datasheet, recalled, not checked
  architecture: gfx950
  link: Infinity Fabric; taken to be the MI355X's
