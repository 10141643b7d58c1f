// The largest magnitude of a tensor, as a float32. It is not finite if any value is not.
#include "common.cuh"

constexpr int THREADS = 256, LOADS = 8;

// Magnitudes order as their bits do, with Inf and NaN last. `peak` must start at zero.
template <class Type>
DEVICE void largest(const uint4* __restrict__ x, i64 vectors, u32* peak) {
  __shared__ u32 of_warp[THREADS / 32];
  uint4 loaded[LOADS] = {};
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    const i64 vector = (i64(blockIdx.x) * LOADS + i) * THREADS + threadIdx.x;
    if (vector < vectors) loaded[i] = __ldg(x + vector);
  }
  u32 best = 0;  // A magnitude in the top bits. What lies below it cannot change which is largest.
#pragma unroll
  for (const uint4& v : loaded) {
    const u32 words[] = {v.x, v.y, v.z, v.w};
    for (const u32 word : words) {
      best = max(best, word << 1);
      if (Type::BYTES == 2) best = max(best, word << 17);
    }
  }
#pragma unroll
  for (int offset = 1; offset < 32; offset *= 2) best = max(best, __shfl_xor_sync(~0u, best, offset));
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = best;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (const u32 other : of_warp) best = max(best, other);
    atomicMax(peak, __float_as_uint(Type::widen(best >> 1, 1)));
  }
}

#define KERNEL(name, Type) \
  extern "C" __global__ void __launch_bounds__(THREADS) name(const uint4* x, i64 vectors, u32* peak) { \
    largest<Type>(x, vectors, peak); \
  }

KERNEL(max_float32, Float32)
KERNEL(max_float16, Float16)
KERNEL(max_bfloat16, BFloat16)
