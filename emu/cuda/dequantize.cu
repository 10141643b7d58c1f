// Packed blocks to values: (element * scale) * tensor scale in float32, saturating, then rounded to the output's type.
#include "common.cuh"

constexpr int THREADS = 256, BLOCKS = 2 * THREADS;

DEVICE float scaled(u32 pair, int index, float tensor_scale) {
  const float value = Float16::widen(pair, index) * tensor_scale;
  return fabsf(value) > LARGEST_FLOAT ? copysignf(LARGEST_FLOAT, value) : value;  // NaN stays NaN.
}

// A thread loads 16 bytes, but stores values from all over the tile, so that both are coalesced.
extern "C" __global__ void __launch_bounds__(THREADS)
dequantize(const u8* payload, const u8* scales, const float* held, float given, i64 blocks, void* values, int type) {
  __shared__ alignas(16) u16 quarters[4 * BLOCKS];
  __shared__ alignas(16) u8 scale_bytes[BLOCKS];
  const i64 first = i64(blockIdx.x) * BLOCKS;
  const int count = min(blocks - first, i64(BLOCKS)), byte = 16 * threadIdx.x;
  if (byte < 8 * count) copy_async(quarters + byte / 2, payload + 8 * first + byte, 8 * count - byte);
  if (byte < count) copy_async(scale_bytes + byte, scales + first + byte, count - byte);
  commit_copies();
  const float tensor_scale = multiplier(held, given);
  const Output out = {values, type};
  await_copies<0>();
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4 * BLOCKS / THREADS; ++i) {
    const u32 quarter = i * THREADS + threadIdx.x;
    if (quarter >= 4 * count) break;
    const uint2 pairs = Decoder<Float16>(scale_bytes[quarter / 4]).four(quarters[quarter], false);
    out.put(16 * first + 4 * quarter, float4{scaled(pairs.x, 0, tensor_scale), scaled(pairs.x, 1, tensor_scale),
                                             scaled(pairs.y, 0, tensor_scale), scaled(pairs.y, 1, tensor_scale)});
  }
}
