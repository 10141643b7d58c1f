source: ../../../build/real-kernels/flashinfer/data/csrc/fp4_kv_quantization.cu
entry: nvfp4_quant_kernel<__nv_bfloat16>
operation: quantize
format: nvfp4-flashinfer-kv
dtype: bfloat16
architecture: sm_120a
options: [--use_fast_math]
arguments: [x, tensor_scale, payload, scales, m, k]
grid: m
block: 128
