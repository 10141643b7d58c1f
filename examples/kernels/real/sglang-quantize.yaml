source: ../../../build/real-kernels/sglang/kernels/ops/quantization/mxfp4_quant_rows.py
entry: _mxfp4_quant_rows
operation: quantize
format: mxfp4-even
dtype: bfloat16
architecture: sm_120a
arguments: [x, payload, scales, k, 1, k / 2, 1, k / 32, 1]
keywords:
  M: m
  N: k
  scaleN: k / 32
  scaleM_pad: m
  scaleN_pad: k / 32
  BLOCK_SIZE: 128
  MXFP4_QUANT_BLOCK_SIZE: 32
  SCALING_MODE: 0
  SHUFFLE: false
grid: [ceil(m / 128), k / 32]
