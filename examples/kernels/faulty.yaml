# hwbed validate examples/kernels/faulty.yaml
format_version: 1
source: faulty.cu
entry: quantize
operation: quantize
format: nvfp4
dtype: float32
arguments: [x, tensor_scale, payload, scales, blocks]
grid: ceil(blocks / 128)
block: 128
