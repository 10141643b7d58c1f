// out[M, N] = A[M, K] times B[N, K] transposed, both packed, under the ordered or the exact contract.
//
// Each mma.sync takes one block of element times scale, in float16, and starts from zero. Its sum needs 20 bits,
// so every tensor core returns it exactly, and the contract's additions are made outside.
#include "common.cuh"

constexpr int THREADS = 256, TILE = 128, DEPTH = 4;  // A step takes DEPTH blocks of TILE rows of each operand.

struct Ordered {
  float sum = 0;
  DEVICE void add(float term) { sum += term; }
  DEVICE float total() const { return sum; }
};

struct Exact {
  i64 sum = 0;
  DEVICE void add(float term) { sum += __float2ll_rn(term * 0x1p20f); }
  DEVICE float total() const { return __ll2float_rn(sum) * 0x1p-20f; }
};

// One operand's share of a step. A thread fetches two blocks of a row, and decodes them for all to use.
struct Tile {
  uint4 packed[THREADS], eights[TILE][2 * DEPTH];

  DEVICE uint4* at(u32 row, u32 eight) { return &eights[row][eight ^ row % 8]; }  // swizzled across the banks

  // Returns the two scale bytes, which are zero past the end of the row. Rows past the last repeat it.
  DEVICE u32 fetch(const uint2* payload, const u8* scales, int rows, int blocks, int first_row, int first_block) {
    const int row = min(first_row + int(threadIdx.x / 2), rows - 1), block = first_block + threadIdx.x % 2 * 2;
    const i64 index = i64(row) * blocks + block;
    uint4& mine = packed[threadIdx.x];
    if (block >= blocks) {
      mine = {};
      return 0;
    }
    if (blocks % 2 == 0) {
      copy_async(&mine, payload + index);
      return __ldg(reinterpret_cast<const u16*>(scales + index));
    }
    const bool both = block + 1 < blocks;  // Every second row is aligned to one block only.
    const uint2 first = __ldg(payload + index), second = both ? __ldg(payload + index + 1) : uint2{};
    mine = {first.x, first.y, second.x, second.y};
    return __ldg(scales + index) | (both ? __ldg(scales + index + 1) << 8 : 0);
  }

  DEVICE void decode(u32 scales) {
    const uint4 mine = packed[threadIdx.x];
    const u32 words[] = {mine.x, mine.y, mine.z, mine.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Decoder<Float16> decoder(scales >> i / 2 * 8 & 0xFF);
      const uint2 low = decoder.four(words[i], false), high = decoder.four(words[i], true);
      *at(threadIdx.x / 2, threadIdx.x % 2 * 4 + i) = {low.x, low.y, high.x, high.y};
    }
  }

  // Returns four 8 x 8 matrices, whose rows lanes 0 to 7, 8 to 15 and so on name.
  DEVICE uint4 fragments(u32 row, u32 eight) {
    uint4 f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w) : "r"(shared_address(at(row, eight))) : "memory");
    return f;
  }
};

template <class Sum>
DEVICE void gemm(const uint2* a_payload, const u8* a_scales, const uint2* b_payload, const u8* b_scales,
                 int m, int n, int blocks, float alpha, float* out) {
  __shared__ Tile a_tile, b_tile;
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_row = blockIdx.x * TILE, first_column = blockIdx.y * TILE;
  const int warp_row = warp / 4 * 64, warp_column = warp % 4 * 32;
  Sum sums[4][4][4];  // [16 rows, 8 columns, fragment register]

  u32 a_next = a_tile.fetch(a_payload, a_scales, m, blocks, first_row, 0);
  u32 b_next = b_tile.fetch(b_payload, b_scales, n, blocks, first_column, 0);
  for (int step = 0; step < blocks; step += DEPTH) {
    commit_copies();
    await_copies<0>();
    a_tile.decode(a_next);
    b_tile.decode(b_next);
    __syncthreads();  // The tiles are whole.
    a_next = a_tile.fetch(a_payload, a_scales, m, blocks, first_row, step + DEPTH);
    b_next = b_tile.fetch(b_payload, b_scales, n, blocks, first_column, step + DEPTH);
#pragma unroll 1
    for (int block = 0; block < DEPTH; ++block) {
      uint2 b[4];
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const uint4 f = b_tile.fragments(warp_column + 8 * j + lane / 16 * 8 + lane % 8, 2 * block + lane / 8 % 2);
        b[j] = {f.x, f.y}, b[j + 1] = {f.z, f.w};
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 a = a_tile.fragments(warp_row + 16 * i + lane % 16, 2 * block + lane / 16);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float4 term = Float16::mma(a, b[j], {});
          sums[i][j][0].add(term.x), sums[i][j][1].add(term.y), sums[i][j][2].add(term.z), sums[i][j][3].add(term.w);
        }
      }
    }
    __syncthreads();  // The tiles are free.
  }

#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = first_row + warp_row + 8 * i + lane / 4;
    if (row >= m) break;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int column = first_column + warp_column + 8 * j + lane % 4 * 2;
      const Sum* pair = &sums[i / 2][j][i % 2 * 2];
      const float2 values = {pair[0].total() * alpha, pair[1].total() * alpha};
      float* to = out + i64(row) * n + column;
      if (n % 2 == 0) {
        if (column < n) *reinterpret_cast<float2*>(to) = values;
      } else {
        if (column < n) to[0] = values.x;
        if (column + 1 < n) to[1] = values.y;
      }
    }
  }
}

#define KERNEL(name, Sum, RESIDENT) \
  extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) \
  name(const uint2* a_payload, const u8* a_scales, const uint2* b_payload, const u8* b_scales, \
       int m, int n, int blocks, float alpha, float* out) { \
    gemm<Sum>(a_payload, a_scales, b_payload, b_scales, m, n, blocks, alpha, out); \
  }

KERNEL(gemm_w4a4_ordered, Ordered, 2)
KERNEL(gemm_w4a4_exact, Exact, 1)
