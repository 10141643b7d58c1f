source: ../../../build/real-kernels/flashinfer/data/csrc/fp4_kv_dequantization.cu
entry: nvfp4_dequant_vectorized_kernel<__nv_bfloat16>
operation: dequantize
format: nvfp4-flashinfer-kv
output_dtype: bfloat16
architecture: sm_120a
arguments: [payload, scales, tensor_scale, out, m, k]
grid: m
block: 128
shared_bytes: 4 + k / 16
