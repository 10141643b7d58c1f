source: ../../../build/real-kernels/sglang/kernels/jit/csrc/moe/expert_pack_mxfp4.cuh
entry: sglang::mxfp4_matvec_kernel<__nv_bfloat16>
operation: gemm-w4a16
format: mxfp4
output_dtype: bfloat16
architecture: sm_120a
include: ../../../build/real-kernels/sglang/kernels/jit/include
options: [-std=c++20, -DSGL_CUDA_ARCH=1200, -UUSE_ROCM]
repack: ggml_blocks.py
arrays:
  slots: {dtype: int32, shape: m, fill: 0}
arguments: [x, b_payload, 0, slots, 0, k, n, m, 1, out]
grid: [m, ceil(n / 16)]
block: 128
