source: ../../../build/real-kernels/vllm/model_executor/layers/quantization/utils/nvfp4_emulation_utils.py
entry: _dequantize_nvfp4_kernel
operation: dequantize
format: nvfp4-torchao   # The same order: the two scales are multiplied first.
match: rounding   # Code 8 gives +0, and not -0.
output_dtype: bfloat16
architecture: sm_120a
arguments: [payload, scales, [tensor_scale], out]
keywords:
  rows_per_batch: m
  num_blocks: k / 16
  BLOCK_SIZE: 16
  has_batch_global_scale: false
  TILE_BLOCKS: min(64, next_power_of_2(k / 16))
grid: [m, ceil(k / 1024)]
