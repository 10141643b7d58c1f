source: ../../../build/real-kernels/sglang/kernels/jit/csrc/gemm/sm120_nvfp4_moe_mtp_mma.cuh
entry: sglang::nvfp4_mtp_mma::fc2<{n}, {k}, 1, true>
operation: gemm-w4a4
format: nvfp4
output_dtype: bfloat16
multiples: {n: 128, k: 64}
most: {m: 4}   # As its host code requires.
architecture: sm_120a
include: ../../../build/real-kernels/sglang/kernels/jit/include
options: [-std=c++20, -DSGL_CUDA_ARCH=1200, -UUSE_ROCM]
repack: swizzled_weights.py
arrays:
  experts: {dtype: int32, shape: m, fill: 0}
  routing: {dtype: float32, shape: m, fill: 1}
arguments: [a_payload, a_scales, b_payload, b_scales, alpha, experts, routing, out]
grid: [n / 64, 1, m]
block: 128
