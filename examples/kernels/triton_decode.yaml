# hwbed validate examples/kernels/triton_decode.yaml
format_version: 1
source: triton_decode.py
entry: decode
operation: dequantize
format: nvfp4
arrays:
  scales: {dtype: float8_e4m3fn}   # They are bytes otherwise.
arguments: [payload, scales, tensor_scale, out, values]
keywords: {TILE: 256, num_warps: 2}
grid: ceil(values / 256)
