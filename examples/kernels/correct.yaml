# hwbed validate examples/kernels/correct.yaml
format_version: 1
source: correct.cu
entry: quantize
operation: quantize
format: nvfp4-torchao
dtype: bfloat16
architecture: sm_120a   # It has the E2M1 conversion. Elsewhere cuda_fp4.h converts in software.
arguments: [x, tensor_scale, payload, scales, 2 * blocks]
grid: ceil(2 * blocks / 256)
block: 256
