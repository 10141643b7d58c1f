source: ../../../build/real-kernels/sglang/kernels/jit/csrc/gemm/mxfp4_dequant.cuh
entry: sglang::mxfp4_dequant_kernel<true>
operation: dequantize
format: mxfp4
match: rounding   # It takes a scale byte of 0 as zero, and not 2^-127.
output_dtype: bfloat16
architecture: sm_120a
include: ../../../build/real-kernels/sglang/kernels/jit/include
options: [-std=c++20, -DSGL_CUDA_ARCH=1200, -UUSE_ROCM]
arguments: [payload, scales, out, blocks]
grid: ceil(blocks / 256)
block: 256
