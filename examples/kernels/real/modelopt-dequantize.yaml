source: ../../../build/real-kernels/modelopt/torch/kernels/quantization/gemm/fp4_kernel.py
entry: fp4_dequantize_kernel
operation: dequantize
format: nvfp4
output_dtype: bfloat16
architecture: sm_120a
arrays:
  scales: {dtype: float8_e4m3fn}
arguments: [payload, scales, [tensor_scale], out, k]
keywords: {BLOCK_SIZE: 16, TILE_SIZE: 128}
grid: ceil(values / 256)
