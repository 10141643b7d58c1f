source: ../../../build/real-kernels/vllm/third_party/triton_kernels/numerics_details/mxfp_details/_downcast_to_mxfp.py
entry: _downcast_to_mxfp
operation: quantize
format: mxfp4-rceil
match: rounding
element_rounding: nearest   # Its ties go away from zero.
dtype: bfloat16
architecture: sm_120a
arguments: [payload, k / 2, 1, scales, k / 32, 1, x, k, 1, m, k]
keywords: {BLOCK_SIZE_OUT_DIM: 128, BLOCK_SIZE_QUANT_DIM: 32, DEQUANT_SCALE_ROUNDING_MODE: 0, num_warps: 8}
grid: [ceil(m / 128), k / 32]
