source: ../../../build/real-kernels/flashinfer/data/csrc/nv_internal/tensorrt_llm/kernels/quantization.cuh
entry: >-
  tensorrt_llm::kernels::quantize_with_block_size<
  tensorrt_llm::BlockScaleQuantizationType::FP16_TO_FP4, __nv_bfloat16, 16, false>
operation: quantize
format: nvfp4-flashinfer
dtype: bfloat16
scale_layout: swizzled
architecture: sm_120a
include:
  - ../../../build/real-kernels/flashinfer/data/include
  - ../../../build/real-kernels/flashinfer/data/csrc/nv_internal
  - ../../../build/real-kernels/flashinfer/data/csrc/nv_internal/include
options: [--use_fast_math, -DENABLE_BF16, -DENABLE_FP8, -DENABLE_FP4]
arguments: [1, m, k, k, x, tensor_scale, payload, scales, 0]   # The last is the 128 x 4 layout.
grid: 128 * ceil(m / 128)
block: min(k / 16, 512)
