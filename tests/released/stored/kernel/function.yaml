# hwbed validate examples/kernels/function.yaml
format_version: 1
source: function.py
entry: dequantize
operation: dequantize
format: nvfp4
arguments: [payload, scales, tensor_scale]
