// Values to packed blocks. A thread encodes one block at a time. Its warp fetches 32 blocks through shared memory,
// so that loads are coalesced, and fetches the next 32 meanwhile.
#include "encode.cuh"

constexpr int WARPS = 4;

// A `given` scale of zero means none. A peak that is not finite makes the scale NaN, and so every later result.
DEVICE float scale_for(float peak, float given) {
  if (!(peak <= LARGEST_FLOAT)) return __uint_as_float(0x7FFFFFFF);
  return given ? given : peak ? fmaxf(peak / (6 * 448), 0x1p-126f) : 1;
}

// Where a thread's scale bytes go. Its blocks are 32 apart, and `done` counts from its first.
struct InRows {
  u8* scales;
  DEVICE InRows(u8* scales, i64 block, u32) : scales(scales + block) {}
  DEVICE void put(u32 done, u8 byte) { scales[done] = byte; }
};

struct Swizzled {
  u8* scales;
  u32 row, column, columns, rows_on, columns_on;
  DEVICE Swizzled(u8* scales, u32 block, u32 columns)
      : scales(scales), row(block / columns), column(block % columns), columns(columns),
        rows_on(32 / columns), columns_on(32 % columns) {}
  DEVICE void put(u32, u8 byte) {
    scales[swizzled_offset(row, column, columns)] = byte;
    row += rows_on, column += columns_on;
    if (column >= columns) ++row, column -= columns;
  }
};

template <class Type, bool MIXED, class Layout>
DEVICE void quantize(const uint4* x, i64 blocks, u32 columns, u32 per_warp, const float* peak, float given,
                     uint2* payload, u8* scales, float* tensor_scale_out) {
  constexpr int VECTORS = Type::BYTES, TILE = 32 * VECTORS;  // A block is this many 16-byte vectors.
  __shared__ __align__(64) uint4 staged[2][WARPS * TILE];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const i64 first = i64(blockIdx.x * WARPS + warp) * per_warp;
  const int count = min(blocks - first, i64(per_warp));
  Layout layout(scales, first + lane, columns);
  x += first * VECTORS + lane, payload += first + lane;

  const auto slot = [&](u32 vector) {  // swizzled, so that no two lanes want one bank
    return shared_address(staged) + u32(sizeof(uint4)) * (warp * TILE + (vector ^ vector / 8 % VECTORS));
  };
  u32 to = slot(lane), from = slot(VECTORS * lane);
  // Each is a place in the two buffers, added, so that a subtraction changes buffers.
  const u32 both_to = 2 * to + sizeof staged[0], both_from = 2 * from + sizeof staged[0];
  int unfetched = count * VECTORS - int(lane);
  const auto fetch = [&] {
#pragma unroll
    for (int i = 0; i < TILE; i += 32) copy_async_or_zero(to + i * u32(sizeof(uint4)), x + i, i >= unfetched);
    commit_copies();
    x += TILE, unfetched -= TILE, to = both_to - to;
  };

  fetch();
  const TensorScale tensor_scale(scale_for(*peak, given));
  if (blockIdx.x == 0 && threadIdx.x == 0) *tensor_scale_out = tensor_scale.value;
  const u32 reciprocals = RECIPROCALS[lane % 8];
#pragma unroll 1
  for (int done = 0, mine = count - int(lane); done < count; done += 32) {
    await_copies<0>();
    __syncwarp();
    fetch();
    Block<Type> values;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      u32* words = values.words + 4 * i;
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(from ^ i * u32(sizeof(uint4))) : "memory");
    }
    const Encoded block = encode<MIXED>(values, tensor_scale, reciprocals);
    if (done < mine) {
      payload[done] = {block.nibbles[0], block.nibbles[1]};
      layout.put(done, block.scale_byte);
    }
    from = both_from - from;
  }
  await_copies<0>();
}

// `columns` counts a row's blocks, and `per_warp`, a multiple of 32, a warp's. The padding of swizzled scales is left
// as it is.
#define KERNEL(name, Type, MIXED, Layout) \
  extern "C" __global__ void __launch_bounds__(32 * WARPS) \
  name(const uint4* x, i64 blocks, u32 columns, u32 per_warp, const float* peak, float given, uint2* payload, \
       u8* scales, float* tensor_scale) { \
    quantize<Type, MIXED, Layout>(x, blocks, columns, per_warp, peak, given, payload, scales, tensor_scale); \
  }

KERNEL(quantize_mixfp4_float32, Float32, true, InRows)
KERNEL(quantize_mixfp4_float16, Float16, true, InRows)
KERNEL(quantize_mixfp4_bfloat16, BFloat16, true, InRows)
KERNEL(quantize_nvfp4_float32, Float32, false, InRows)
KERNEL(quantize_nvfp4_float16, Float16, false, InRows)
KERNEL(quantize_nvfp4_bfloat16, BFloat16, false, InRows)
KERNEL(quantize_mixfp4_float32_swizzled, Float32, true, Swizzled)
KERNEL(quantize_mixfp4_float16_swizzled, Float16, true, Swizzled)
KERNEL(quantize_mixfp4_bfloat16_swizzled, BFloat16, true, Swizzled)
KERNEL(quantize_nvfp4_float32_swizzled, Float32, false, Swizzled)
KERNEL(quantize_nvfp4_float16_swizzled, Float16, false, Swizzled)
KERNEL(quantize_nvfp4_bfloat16_swizzled, BFloat16, false, Swizzled)
