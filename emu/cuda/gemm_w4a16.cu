// out[M, N] = X[M, K] times W[N, K] transposed, for a few 16-bit rows of X and packed W: a decode step.
//
// The weights stream through shared memory still packed, and are decoded in registers. They are the tensor
// core's 16-row operand. X is its 8-column one, and goes straight to registers, a stage ahead: in shared memory it
// would leave no room for a second thread block on sm_120. emu/reference/w4a16.py states the order of the sums, and is their twin.
#include "common.cuh"

constexpr int THREADS = 256, COLUMNS = 32, PARTS = 4, STAGES = 4;
constexpr int DEPTH = 32;  // blocks in a stage: one 32-byte sector of scales for each row of W

// A row of W may start anywhere, so its copy starts at the aligned address before. The pitches hold that slack,
// and keep a warp's lanes in different banks.
constexpr int PAYLOAD_PITCH = 8 * DEPTH + 32, SCALE_PITCH = DEPTH + 16;
constexpr int SCALES_AT = COLUMNS * PAYLOAD_PITCH, STAGE_BYTES = SCALES_AT + COLUMNS * SCALE_PITCH;

// One 16-byte piece of a row, which a thread copies in every stage.
struct Piece {
  const u8* from;
  int to, step, left;
  bool needed;

  DEVICE Piece(const u8* matrix, i64 row, int row_bytes, int step, int index, int row_at)
      : to(row_at + 16 * index), step(step) {
    const int ahead = row * row_bytes % 16 - 16 * index;  // from this piece to the row's first byte
    from = matrix + row * row_bytes - ahead;
    left = ahead + row_bytes;
    needed = ahead + step > 0;
  }

  DEVICE void copy(u8* stage, bool whole) const {
    if (whole) copy_async(stage + to, from);
    else copy_async(stage + to, from, left);
  }

  DEVICE void advance() { from += step, left -= step; }
};

template <class Type, int ROWS>
DEVICE void gemm(const uint4* x, const u8* payload, const u8* scales, int m, int n, int blocks, float tensor_scale,
                 Output out) {
  __shared__ union {
    alignas(16) u8 stages[STAGES][STAGE_BYTES];
    float partial[PARTS][ROWS][COLUMNS + 4];
  } shared;
  const u32 thread = threadIdx.x, across = (n + COLUMNS - 1) / COLUMNS;
  const int first_row = blockIdx.x / across * ROWS, first_column = blockIdx.x % across * COLUMNS;
  const int rows = min(m - first_row, ROWS), steps = (blocks + DEPTH - 1) / DEPTH;
  const auto stage_of = [&](u32 step) { return shared.stages[step % STAGES]; };

  // Eight threads copy a row of W: two pieces of payload each, then three pieces of scales and the payload's slack.
  // Rows past the last repeat it, and are dropped.
  const int copied = thread / 8, eighth = thread % 8, w_row = min(first_column + copied, n - 1);
  const auto of_payload = [&](int index) {
    return Piece(payload, w_row, 8 * blocks, 8 * DEPTH, index, copied * PAYLOAD_PITCH);
  };
  Piece near = of_payload(eighth), far = of_payload(8 + eighth);
  Piece rest = eighth < 3 ? Piece(scales, w_row, blocks, DEPTH, eighth, SCALES_AT + copied * SCALE_PITCH)
                          : of_payload(16);
  rest.needed &= eighth < 4;
  const auto copy = [&](u8* stage, bool whole) {
    near.copy(stage, whole), far.copy(stage, whole);
    if (rest.needed) rest.copy(stage, whole);
  };
  // Near the end of a row, copies stop at its last byte and fill up with zeros. That costs more instructions.
  const int whole_steps = blocks % DEPTH ? steps - 2 : steps;
  const auto fetch = [&](int step) {
    if (step < whole_steps) copy(stage_of(step), true);
    else if (step < steps) copy(stage_of(step), false);
    commit_copies();
    near.advance(), far.advance(), rest.advance();
  };

  // A warp takes 16 rows of W and a quarter of each stage. A lane decodes whole blocks of two of those rows.
  const int part = thread / 32 % PARTS, group = thread % 32 / 4, in_group = thread % 4;
  const int column = thread / (32 * PARTS) * 16 + group, first_block = part * (DEPTH / PARTS) + in_group;
  int nibbles_at[2], scale_at[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const u32 start = u32(min(first_column + column + 8 * i, n - 1)) * blocks;  // Only its last bits matter.
    nibbles_at[i] = (column + 8 * i) * PAYLOAD_PITCH + 8 * (start % 2 + first_block);
    scale_at[i] = SCALES_AT + (column + 8 * i) * SCALE_PITCH + start % 16 + first_block;
  }
  float4 sums[ROWS / 8] = {};

  // The same lane needs X for the same blocks. Spare lanes repeat the last row, and are dropped.
  const uint4* next_x[ROWS / 8];
  uint4 values[DEPTH / PARTS / 4][2][ROWS / 8];  // [block, half, 8 rows]
  int x_left = blocks - first_block;
  const auto fetch_x = [&](int block, int half, int i) {
    values[block / 4][half][i] = block < x_left ? __ldg(next_x[i] + 2 * block + half) : uint4{};
  };
#pragma unroll
  for (int i = 0; i < ROWS / 8; ++i) {
    next_x[i] = x + 2 * (i64(first_row + min(8 * i + group, rows - 1)) * blocks + first_block);
#pragma unroll
    for (int block = 0; block < DEPTH / PARTS; block += 4) fetch_x(block, 0, i), fetch_x(block, 1, i);
  }

#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) fetch(step);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    await_copies<STAGES - 2>();
    __syncthreads();  // This stage has arrived, and the one before is free.
    fetch(step + STAGES - 1);
    const u8* stage = stage_of(step);
    x_left -= DEPTH;
#pragma unroll
    for (const uint4*& row : next_x) row += 2 * DEPTH;
#pragma unroll
    for (int block = 0; block < DEPTH / PARTS; block += 4) {
      const Decoder<Type> upper(stage[scale_at[0] + block]), lower(stage[scale_at[1] + block]);
      const uint2 up = *reinterpret_cast<const uint2*>(stage + nibbles_at[0] + 8 * block);
      const uint2 down = *reinterpret_cast<const uint2*>(stage + nibbles_at[1] + 8 * block);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint4 weights[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint2 above = upper.four(half ? up.y : up.x, i), below = lower.four(half ? down.y : down.x, i);
          weights[i] = {above.x, below.x, above.y, below.y};
        }
#pragma unroll
        for (int i = 0; i < ROWS / 8; ++i) {
          const uint4 v = values[block / 4][half][i];
          sums[i] = Type::mma(weights[1], {v.z, v.w}, Type::mma(weights[0], {v.x, v.y}, sums[i]));
          fetch_x(block, half, i);
        }
      }
    }
  }

  __syncthreads();  // The stages are free.
  auto& partial = shared.partial;
#pragma unroll
  for (int i = 0; i < ROWS / 8; ++i) {
    float(*to)[COLUMNS + 4] = &partial[part][8 * i + 2 * in_group];
    to[0][column] = sums[i].x, to[1][column] = sums[i].y, to[0][column + 8] = sums[i].z, to[1][column + 8] = sums[i].w;
  }
  __syncthreads();  // Every part is in.
  const int c = thread % COLUMNS;
  for (int r = thread / COLUMNS; r < rows && first_column + c < n; r += THREADS / COLUMNS) {
    const float sum = (partial[0][r][c] + partial[1][r][c]) + (partial[2][r][c] + partial[3][r][c]);
    out.put(i64(first_row + r) * n + first_column + c, sum * tensor_scale);
  }
}

#define KERNEL(name, Type, ROWS) \
  extern "C" __global__ void __launch_bounds__(THREADS, 2) \
  name(const uint4* x, const u8* payload, const u8* scales, const float* held, float given, int m, int n, int blocks, \
       void* out, int out_type) { \
    gemm<Type, ROWS>(x, payload, scales, m, n, blocks, multiplier(held, given), {out, out_type}); \
  }

KERNEL(gemm_w4a16_float16_8, Float16, 8)
KERNEL(gemm_w4a16_bfloat16_8, BFloat16, 8)
KERNEL(gemm_w4a16_float16_16, Float16, 16)
KERNEL(gemm_w4a16_bfloat16_16, BFloat16, 16)
