// What the two W4A4 products share. Eight warps make a 128 x 128 tile of the result, 64 x 32 each.
#pragma once
#include "common.cuh"

constexpr int THREADS = 256, TILE = 128;

DEVICE u32 warp_row() { return threadIdx.x / 128 * 64; }
DEVICE u32 warp_column() { return threadIdx.x / 32 % 4 * 32; }

// Returns four matrices of 8 rows of 16 bytes, whose rows lanes 0 to 7, 8 to 15 and so on name.
DEVICE uint4 load_matrices(const uint4* row) {
  uint4 f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w) : "r"(shared_address(row)) : "memory");
  return f;
}

// `sums` is a warp's fragments, by 16 rows and 8 columns.
DEVICE void store_tile(const float4 (&sums)[4][4], float alpha, int m, int n, Output out) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = blockIdx.x * TILE + warp_row() + 8 * i + lane / 4;
    if (row >= m) break;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int column = blockIdx.y * TILE + warp_column() + 8 * j + lane % 4 * 2;
      const float4 four = sums[i / 2][j];
      const float first = (i % 2 ? four.z : four.x) * alpha, second = (i % 2 ? four.w : four.y) * alpha;
      const i64 index = i64(row) * n + column;
      if (n % 2 == 0) {
        if (column < n) out.put(index, float2{first, second});
      } else {
        if (column < n) out.put(index, first);
        if (column + 1 < n) out.put(index + 1, second);
      }
    }
  }
}

// `blocks` counts those of a row.
#define KERNEL(name, RESIDENT, ...) \
  extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) \
  name(const uint2* a_payload, const u8* a_scales, const float* a_held, float a_given, \
       const uint2* b_payload, const u8* b_scales, const float* b_held, float b_given, \
       int m, int n, int blocks, void* out, int out_type) { \
    float4 sums[4][4] = {}; \
    multiply<__VA_ARGS__>(a_payload, a_scales, b_payload, b_scales, m, n, blocks, sums); \
    store_tile(sums, multiplier(a_held, a_given) * multiplier(b_held, b_given), m, n, {out, out_type}); \
  }
