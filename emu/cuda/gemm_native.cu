// out[M, N] = A[M, K] times B[N, K] transposed, on sm_120's FP4 tensor cores. The scales are swizzled.
// emu/reference/w4a4.py states the order of the sums, and is their twin.
//
// The hardware reads every nibble as E2M1. What an integer's code then falls short by is E2M1 too:
//
//   integer   0   1    2   3    4   5   6   7
//   read as   0   0.5  1   1.5  2   3   4   6
//   the rest  0   0.5  1   1.5  2   2   2   1
//
// So a MixFP4 operand takes a second product, of the rests, under scales that are zero for its E2M1 blocks.
#include "tiles.cuh"

constexpr int DEPTH = 8;  // blocks in a stage, which is two instructions deep

DEVICE u32 rests(u32 codes) {
  const u32 dropped = codes << 1 & codes << 2 & 0x44444444 | codes >> 1 & ~(codes << 1) & 0x22222222 | codes >> 2 & 0x11111111;
  return codes & ~dropped;
}

DEVICE u32 scales_of_rests(u32 scales) { return scales & pick_bytes(scales, 0, 0xBA98); }

DEVICE void mma(uint4 a, u32 a_scales, uint2 b, u32 b_scales, float4& c) {
  asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, %10, {0, 0}, %11, {0, 0};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(a_scales), "r"(b_scales));
}

// One operand's share of a stage. Both arrays are swizzled across the banks.
struct Stage {
  uint4 payload[TILE][DEPTH / 2], scales[DEPTH / 4][32];

  DEVICE uint4* pair(u32 row, u32 index) { return &payload[row][index ^ row / 2 % 4]; }
  DEVICE uint4* scale_line(u32 half, u32 line) { return &scales[half][line ^ (line & 8) / 2]; }
  DEVICE u32* scale_word(u32 half, u32 row) { return reinterpret_cast<u32*>(scale_line(half, row % 32)) + row / 32; }
};

// Copies up to two blocks, and zeros for those that are not `left`. It is kept out of the loop, which seldom needs it.
__device__ __noinline__ void copy_ragged(u32 to, const uint2* from, int left) {
  copy_eight_async(to, from, 8 * left);
  copy_eight_async(to + 8, from + 1, 8 * left - 8);
}

// A thread's part in fetching an operand: two blocks from each of two rows, and for some a line of scales.
// Rows past the last repeat it, and blocks past the last are zero.
struct Fetcher {
  const uint2* payload[2];
  const uint4* scales;

  DEVICE Fetcher(const uint2* all_payload, const u8* all_scales, int rows, int blocks, int first_row) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      payload[i] = all_payload + i64(min(first_row + 64 * i + int(threadIdx.x / 4), rows - 1)) * blocks + threadIdx.x % 4 * 2;
    }
    scales = reinterpret_cast<const uint4*>(all_scales + swizzled_offset(first_row, 0, blocks)) + threadIdx.x;
  }

  DEVICE void fetch(Stage& stage, int left) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 to = shared_address(stage.pair(64 * i + threadIdx.x / 4, threadIdx.x % 4));
      // With an odd count of blocks, every second row is aligned to one block only.
      if (left % 2 == 0 && left >= DEPTH) copy_async(to, payload[i]);
      else copy_ragged(to, payload[i], left - int(threadIdx.x % 4 * 2));
      payload[i] += DEPTH;
    }
    if (threadIdx.x < (left > 4 ? 64 : 32)) copy_async(stage.scale_line(threadIdx.x / 32, threadIdx.x % 32), scales);
    scales += 64;
  }
};

// Adds the products of four blocks. `kept` clears the type bits, and the padding after a row's last scale.
template <bool MIXED_A, bool MIXED_B>
DEVICE void add_products(Stage& a_stage, Stage& b_stage, int half, u32 kept, float4 (&sums)[4][4]) {
  const u32 lane = threadIdx.x % 32;
  uint2 b[4];
  u32 b_scales[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) b_scales[j] = *b_stage.scale_word(half, warp_column() + 8 * j + lane / 4);
#pragma unroll
  for (int j = 0; j < 4; j += 2) {
    const uint4 f = load_matrices(b_stage.pair(warp_column() + 8 * j + lane / 16 * 8 + lane % 8, 2 * half + lane / 8 % 2));
    b[j] = {f.x, f.y}, b[j + 1] = {f.z, f.w};
  }
  uint2 a_scale_pairs[2];  // of rows 32 apart
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    a_scale_pairs[i] = *reinterpret_cast<uint2*>(a_stage.scale_word(half, warp_row() + 16 * i + lane % 2 * 8 + lane / 4));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto times_b = [&](uint4 a, u32 a_scales) {
#pragma unroll
      for (int j = 0; j < 4; ++j) mma(a, a_scales & kept, b[j], b_scales[j] & kept, sums[i][j]);
#pragma unroll
      for (int j = 0; j < 4 * MIXED_B; ++j) {
        mma(a, a_scales & kept, {rests(b[j].x), rests(b[j].y)}, scales_of_rests(b_scales[j]) & kept, sums[i][j]);
      }
    };
    const uint4 a = load_matrices(a_stage.pair(warp_row() + 16 * i + lane % 16, 2 * half + lane / 16));
    const u32 a_scales = i < 2 ? a_scale_pairs[i % 2].x : a_scale_pairs[i % 2].y;
    times_b(a, a_scales);
    if (MIXED_A) times_b({rests(a.x), rests(a.y), rests(a.z), rests(a.w)}, scales_of_rests(a_scales));
  }
}

template <bool MIXED_A, bool MIXED_B>
DEVICE void multiply(const uint2* a_payload, const u8* a_scales, const uint2* b_payload, const u8* b_scales,
                     int m, int n, int blocks, float4 (&sums)[4][4]) {
  __shared__ Stage a_stages[2], b_stages[2];
  Fetcher a(a_payload, a_scales, m, blocks, blockIdx.x * TILE), b(b_payload, b_scales, n, blocks, blockIdx.y * TILE);
  const auto fetch = [&](int stage, int left) {
    if (left > 0) a.fetch(a_stages[stage], left), b.fetch(b_stages[stage], left);
    commit_copies();
  };

  fetch(0, blocks);
#pragma unroll 1
  for (int left = blocks, stage = 0; left > 0; left -= DEPTH, stage ^= 1) {
    await_copies<0>();
    __syncthreads();  // This stage has arrived, and the other is free.
    fetch(stage ^ 1, left - DEPTH);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int missing = max(4 * half + 4 - left, 0);
      if (missing < 4) add_products<MIXED_A, MIXED_B>(a_stages[stage], b_stages[stage], half, 0x7F7F7F7F >> 8 * missing, sums);
    }
  }
}

// The names count the products for each 64 of K.
KERNEL(gemm_native_1, 2, false, false)
KERNEL(gemm_native_2, 2, false, true)
KERNEL(gemm_native_4, 1, true, true)
