// out[M, N] = A[M, K] times B[N, K] transposed, both packed, on 16-bit tensor cores.
//
// Each mma.sync takes one block of element times scale, in float16. Under the chained contract it adds to the
// running sum. Under the others it starts from zero: a block's sum needs 20 bits, so every tensor core returns it
// exactly, and the contract's additions are made outside.
#include "tiles.cuh"

constexpr int DEPTH = 4;  // A step takes DEPTH blocks of TILE rows of each operand.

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

// A fragment of the result.
template <class Sum>
struct AddedOutside {
  static constexpr int UNROLLED = 1;  // More would need too many registers.
  Sum x, y, z, w;
  DEVICE void add(uint4 a, uint2 b) {
    const float4 term = Float16::mma(a, b, {});
    x.add(term.x), y.add(term.y), z.add(term.z), w.add(term.w);
  }
  DEVICE float4 total() const { return {x.total(), y.total(), z.total(), w.total()}; }
};

struct Chained {
  static constexpr int UNROLLED = DEPTH;
  float4 sum = {};
  DEVICE void add(uint4 a, uint2 b) { sum = Float16::mma(a, b, sum); }
  DEVICE float4 total() const { return sum; }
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
};

template <class Fragment>
DEVICE void multiply(const uint2* a_payload, const u8* a_scales, const uint2* b_payload, const u8* b_scales,
                     int m, int n, int blocks, float4 (&totals)[4][4]) {
  __shared__ Tile a_tile, b_tile;
  const u32 lane = threadIdx.x % 32;
  const int first_row = blockIdx.x * TILE, first_column = blockIdx.y * TILE;
  Fragment sums[4][4];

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
#pragma unroll Fragment::UNROLLED
    for (int block = 0; block < DEPTH; ++block) {
      uint2 b[4];
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const uint4 f = load_matrices(b_tile.at(warp_column() + 8 * j + lane / 16 * 8 + lane % 8, 2 * block + lane / 8 % 2));
        b[j] = {f.x, f.y}, b[j + 1] = {f.z, f.w};
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 a = load_matrices(a_tile.at(warp_row() + 16 * i + lane % 16, 2 * block + lane / 16));
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i][j].add(a, b[j]);
      }
    }
    __syncthreads();  // The tiles are free.
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) totals[i / 4][i % 4] = sums[i / 4][i % 4].total();
}

KERNEL(gemm_w4a4_ordered, 2, AddedOutside<Ordered>)
KERNEL(gemm_w4a4_exact, 1, AddedOutside<Exact>)
KERNEL(gemm_w4a4_chained, 2, Chained)
