source: ../../../build/real-kernels/flashinfer/moe_ep/kernels/flashinfer/sm120_nvfp4_split/moe_sm120_nvfp4_split/native_qmma_reference.cu
entry: reference
operation: gemm-w4a4
format: nvfp4
multiples: {k: 64}
architecture: sm_120a
repack: times_alpha.py
arguments: [a_payload, a_scales, b_payload, b_scales, out, m, n, k]
grid: [ceil(n / 16), ceil(m / 8)]
block: 32
