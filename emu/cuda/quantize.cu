// Algorithm 1 of the MixFP4 paper (arXiv 2605.31035), with the emulator's bytes. NVFP4 is its first candidate alone.
//
// A thread encodes one block. Its warp fetches 32 blocks at a time through shared memory, so that loads are
// coalesced, and fetches the next 32 meanwhile.
//
// Three true divisions for each value would take longer than its load. An ordinary block, whose scales are
// normal and do not saturate, gets the same quotients from reciprocals and needs no clamps.
#include "common.cuh"

constexpr int WARPS = 4, TILES_PER_WARP = 4;

// Correctly rounded division by a number that is known in advance: the first quotient's remainder is exact,
// and corrects it. The remainder underflows only where the quotient's square is zero anyway.
struct Divisor {
  float value, reciprocal;
  template <bool ORDINARY>
  DEVICE float divide(float x) const {
    if (!ORDINARY) return x / value;
    const float first = x * reciprocal;
    return fmaf(fmaf(-first, value, x), reciprocal, first);
  }
};

// Rounds to nearest even, by adding a number whose last bit is worth one step.
template <int MANTISSA_BITS>
DEVICE float round_to_minifloat(float x, float smallest_normal) {
  const float binade = __uint_as_float(__float_as_uint(fmaxf(x, smallest_normal)) & 0x7F800000);
  constexpr float large = 1 << (23 - MANTISSA_BITS);
  return fmaf(binade, -large, fmaf(binade, large, x));
}

struct Encoded {
  u32 nibbles[2], scale_byte;
  float error;
};

template <bool INTEGERS, bool ORDINARY>
DEVICE Encoded attempt(const float (&a)[16], float peak) {
  constexpr float top = INTEGERS ? 7 : 6;
  const float wanted = Divisor{top, 1 / top}.divide<ORDINARY>(peak);
  const float scale = round_to_minifloat<3>(fminf(wanted, 448), 0x1p-6f);
  // A scale has four bits, so a reciprocal in two parts gives the correctly rounded quotient.
  const float high = __frcp_rn(scale), low = fmaf(-scale, high, 1) * high;

  Encoded block = {{0, 0}, __float_as_uint(scale * 0x1p-120f) >> 20 | (INTEGERS ? 0x80 : 0)};
  float errors[31];  // the 16 squares, then the sums of adjacent pairs, level by level
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float unrounded = ORDINARY ? fmaf(a[i], high, a[i] * low) : fminf(a[i] / (scale ? scale : 1), top);
    const int place = 4 * (i % 8);
    float element;
    if (INTEGERS) {
      const float sum = unrounded + 0x1p23f;
      element = sum - 0x1p23f;
      block.nibbles[i / 8] += (__float_as_uint(sum) - __float_as_uint(0x1p23f)) << place;
    } else {
      element = round_to_minifloat<1>(unrounded, 1);
      const u32 code = __float_as_uint(element * 0x1p-126f);  // in bits 22 to 24
      block.nibbles[i / 8] += place < 22 ? code >> max(22 - place, 0) : code << max(place - 22, 0);
    }
    const float difference = fmaf(-element, scale, a[i]);  // The product is exact.
    errors[i] = difference * difference;
  }
#pragma unroll
  for (int i = 0; i < 15; ++i) errors[16 + i] = errors[2 * i] + errors[2 * i + 1];
  block.error = errors[30];
  return block;
}

template <bool MIXED, bool ORDINARY>
DEVICE Encoded choose(const float (&x)[16], float peak, Divisor tensor_scale) {
  float a[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) a[i] = tensor_scale.divide<ORDINARY>(fabsf(x[i]));
  peak = tensor_scale.divide<ORDINARY>(peak);
  const Encoded floats = attempt<false, ORDINARY>(a, peak);
  if (!MIXED) return floats;
  const Encoded integers = attempt<true, ORDINARY>(a, peak);
  return floats.error < integers.error ? floats : integers;
}

template <bool MIXED>
DEVICE Encoded encode(const float (&x)[16], Divisor tensor_scale) {
  float peak = 0;
  u32 signs[2] = {0, 0};
#pragma unroll
  for (int i = 15; i >= 0; --i) {
    peak = fmaxf(peak, fabsf(x[i]));
    signs[i / 8] = __funnelshift_l(__float_as_uint(x[i]), signs[i / 8], 4);
  }
  if (peak == 0) return {};
  const float g = tensor_scale.value, roughly = peak * tensor_scale.reciprocal;
  const bool ordinary = g >= 0x1p-24f && g <= 0x1p120f && roughly >= 0.125f && roughly <= 3000;
  Encoded block = ordinary ? choose<MIXED, true>(x, peak, tensor_scale) : choose<MIXED, false>(x, peak, tensor_scale);
  if ((block.scale_byte & 0x7F) == 0) return {};  // so that zero padding equals quantized zeros
  block.nibbles[0] |= signs[0] & 0x88888888;
  block.nibbles[1] |= signs[1] & 0x88888888;
  return block;
}

template <class Type, bool MIXED>
DEVICE void quantize(const uint4* x, i64 blocks, float g, uint2* payload, u8* scales) {
  constexpr int VECTORS = Type::BYTES, PER_WORD = 4 / Type::BYTES;  // A block is this many 16-byte vectors.
  __shared__ uint4 staged[WARPS][2][32 * VECTORS];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const i64 first = (i64(blockIdx.x) * WARPS + warp) * (32 * TILES_PER_WARP);
  const int count = min(blocks - first, i64(32 * TILES_PER_WARP));
  const Divisor tensor_scale = {g, __frcp_rn(g)};
  x += first * VECTORS + lane, payload += first + lane, scales += first + lane;

  const auto slot = [&](u32 tile, u32 vector) {  // swizzled, so that no two lanes want one bank
    return &staged[warp][tile % 2][vector ^ vector / 8 % VECTORS];
  };
  int left = count * VECTORS - int(lane);
  const auto fetch = [&](int tile) {
    uint4* to = slot(tile, lane);
#pragma unroll
    for (int i = 0; i < 32 * VECTORS; i += 32) {
      if (i < left) copy_async(to + i, x + i);
    }
    commit_copies();
    x += 32 * VECTORS, left -= 32 * VECTORS;
  };

  fetch(0);
#pragma unroll 1
  for (int tile = 0; 32 * tile < count; ++tile) {
    await_copies<0>();
    __syncwarp();
    fetch(tile + 1);
    if (32 * tile + lane < count) {
      float values[16];
#pragma unroll
      for (int i = 0; i < VECTORS; ++i) {
        const uint4 v = *slot(tile, VECTORS * lane + i);
        const u32 words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
        for (int j = 0; j < 4 * PER_WORD; ++j) values[4 * PER_WORD * i + j] = Type::widen(words[j / PER_WORD], j % PER_WORD);
      }
      const Encoded block = encode<MIXED>(values, tensor_scale);
      payload[32 * tile] = {block.nibbles[0], block.nibbles[1]};
      scales[32 * tile] = block.scale_byte;
    }
  }
}

#define KERNEL(name, Type, MIXED) \
  extern "C" __global__ void __launch_bounds__(32 * WARPS) \
  name(const uint4* x, i64 blocks, float tensor_scale, uint2* payload, u8* scales) { \
    quantize<Type, MIXED>(x, blocks, tensor_scale, payload, scales); \
  }

KERNEL(quantize_mixfp4_float32, Float32, true)
KERNEL(quantize_mixfp4_float16, Float16, true)
KERNEL(quantize_mixfp4_bfloat16, BFloat16, true)
KERNEL(quantize_nvfp4_float32, Float32, false)
KERNEL(quantize_nvfp4_float16, Float16, false)
KERNEL(quantize_nvfp4_bfloat16, BFloat16, false)
