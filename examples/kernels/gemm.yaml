# hwbed validate examples/kernels/gemm.yaml
format_version: 1
source: gemm.cu
entry: gemm<64>
operation: gemm-w4a16
format: nvfp4
dtype: float16
output_dtype: float16
accumulate: any   # Its order is not ours, so it is checked against an error bound.
multiples: {k: 64}
architecture: sm_120a
arguments: [x, b_payload, b_scales, b_tensor_scale, out, m, n, k]
grid: [ceil(n / 8), ceil(m / 16)]
block: 32
