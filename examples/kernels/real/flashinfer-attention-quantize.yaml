source: ../../../build/real-kernels/flashinfer/data/csrc/nvfp4_attention_sm120/nvfp4_attention_sm120_quantize.cu
entry: flashinfer::nvfp4_attention_sm120::scaled_fp4_quant_kernel<{k}, 128, false, __nv_bfloat16>
operation: quantize
format: nvfp4-flashinfer
tensor_scale: 1   # It has none.
dtype: bfloat16
multiples: {m: 128, k: 64}
most: {k: 128}
architecture: sm_120a
include: ../../../build/real-kernels/flashinfer/data/include
options: [--use_fast_math]
repack: attention_scales.py
arguments: [x, payload, scales, 1, 1, m, 0, 0, k, 0, 0, k / 2, 0, 0, k / 16]
grid: m / 128
block: 8 * k
