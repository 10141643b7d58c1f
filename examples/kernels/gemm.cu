// A small W4A16 GEMM with cp.async, ldmatrix and one chain of mma.sync. A warp makes 16 x 8 outputs.
#include <cstdint>
#include <cuda_fp16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>
#include <cuda_pipeline.h>

__device__ uint32_t decode(uint8_t two_nibbles, __nv_fp8_e4m3 scale) {
  const __half2 pair = __hmul2(__nv_cvt_fp4x2_to_halfraw2(two_nibbles, __NV_E2M1), __half2half2(__half(scale)));
  return reinterpret_cast<const uint32_t&>(pair);
}

template <int DEPTH>
__global__ void gemm(const __half* x, const uint8_t* payload, const __nv_fp8_e4m3* scales, float tensor_scale,
                     __half* out, int m, int n, int k) {
  __shared__ alignas(16) __half tile[16][DEPTH + 8];
  const int lane = threadIdx.x, group = lane / 4, pair = lane % 4;
  const int first_row = 16 * blockIdx.y, first_column = 8 * blockIdx.x;
  const int x_row = min(first_row + lane % 16, m - 1), w_row = min(first_column + group, n - 1);
  float sums[4] = {};

  for (int start = 0; start < k; start += DEPTH) {
    for (int i = lane / 16 * 8; i < DEPTH; i += 16) {
      __pipeline_memcpy_async(&tile[lane % 16][i], x + x_row * k + start + i, 16);
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncwarp();
    for (int i = 0; i < DEPTH; i += 16) {
      uint32_t a[4];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                   : "r"(uint32_t(__cvta_generic_to_shared(&tile[lane % 16][i + lane / 16 * 8]))) : "memory");
      const int block = (w_row * k + start + i) / 16;
      const uint32_t b[] = {decode(payload[8 * block + pair], scales[block]),
                            decode(payload[8 * block + 4 + pair], scales[block])};
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    }
    __syncwarp();
  }

  for (int i = 0; i < 4; ++i) {
    const int row = first_row + group + i / 2 * 8, column = first_column + 2 * pair + i % 2;
    if (row < m && column < n) out[row * n + column] = __float2half(sums[i] * tensor_scale);
  }
}
