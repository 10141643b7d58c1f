// Scale bytes from rows to Blackwell's 128 x 4 tiles, and back. A thread moves one word of a tile.
#include "common.cuh"

constexpr int THREADS = 128;

struct Word {
  i64 tiled, in_rows;
  int count;  // of its bytes that are not padding

  DEVICE Word(int rows, int columns) : tiled(i64(blockIdx.x) * THREADS + threadIdx.x) {
    const u32 across = (columns + 3) / 4;
    const int row = blockIdx.x / across * 128 + threadIdx.x % 4 * 32 + threadIdx.x / 4, column = blockIdx.x % across * 4;
    in_rows = i64(row) * columns + column;
    count = row < rows ? columns - column : 0;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) swizzle(const u8* from, int rows, int columns, u32* to) {
  const Word word(rows, columns);
  u32 bytes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < word.count) bytes |= __ldg(from + word.in_rows + i) << 8 * i;
  }
  to[word.tiled] = bytes;
}

extern "C" __global__ void __launch_bounds__(THREADS) swizzle_undone(const u32* from, int rows, int columns, u8* to) {
  const Word word(rows, columns);
  const u32 bytes = from[word.tiled];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < word.count) to[word.in_rows + i] = bytes >> 8 * i;
  }
}
