// Algorithm 1 of the MixFP4 paper (arXiv 2605.31035) for one block, with the emulator's bytes. NVFP4 is its first
// candidate alone.
//
// `carefully` is the algorithm as written, with three true divisions for each value. `encode` gets the same bytes
// from reciprocals where the scales are normal and do not saturate, and calls `carefully` for the other blocks.
#pragma once
#include "common.cuh"

template <class Type>
struct Block {
  static constexpr int WORDS = 4 * Type::BYTES;
  u32 words[WORDS];

  DEVICE float operator[](int i) const { return Type::widen(words[i * WORDS / 16], i % (16 / WORDS)); }

  DEVICE float peak() const {
    u32 largest = words[0];
#pragma unroll
    for (int i = 1; i < WORDS; ++i) largest = Type::larger_magnitudes(largest, words[i]);
    if (Type::BYTES == 2) largest = Type::larger_magnitudes(largest, pick_bytes(largest, 0, 0x1032));
    return fabsf(Type::widen(largest, 0));
  }

  // Gives the nibbles of the first or the second eight values their signs.
  DEVICE u32 with_signs(u32 nibbles, int half) const {
    const u32* w = words + half * WORDS / 2;
    if (Type::BYTES == 2) {
      const u32 first = pick_bytes(w[0], w[1], 0xFBD9), second = pick_bytes(w[2], w[3], 0xFBD9);
      return nibbles | pick_bytes(first, second, 0x5410) & 0x08080808 | pick_bytes(first, second, 0x7632) & 0x80808080;
    }
    u32 signs = 0;
#pragma unroll
    for (int i = WORDS / 2 - 1; i >= 0; --i) signs = __funnelshift_l(w[i], signs, 4);
    return nibbles | signs & 0x88888888;
  }
};

struct Encoded {
  u32 nibbles[2], scale_byte;
};

DEVICE float binade_of(float x) { return __uint_as_float(__float_as_uint(x) & 0x7F800000); }

// Rounds to nearest even, by adding a number whose last bit is worth one step.
DEVICE float to_minifloat(float x, float smallest_normal, float large) {
  const float binade = binade_of(fmaxf(x, smallest_normal));
  return fmaf(binade, -large, fmaf(binade, large, x));
}

// One candidate, which is given a block's magnitudes four at a time.
template <bool INTEGERS>
struct Attempt {
  static constexpr float TOP = INTEGERS ? 7 : 6;
  float scale, errors[4] = {};  // of each four
  u32 low = 0, high = 0;

  DEVICE Attempt(float peak) : scale(to_minifloat(fminf(peak / TOP, 448), 0x1p-6f, 0x1p20f)) {}

  DEVICE void add(const float (&a)[4]) {
    float squares[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float unrounded = fminf(a[i] / (scale ? scale : 1), TOP);
      const float element = INTEGERS ? rintf(unrounded) : to_minifloat(unrounded, 1, 0x1p22f);
      const u32 code = INTEGERS ? u32(element) : __float_as_uint(element * 0x1p-126f) >> 22;
      low = __funnelshift_r(low, high, 4), high = __funnelshift_r(high, code, 4);
      const float difference = fmaf(-element, scale, a[i]);  // The product is exact.
      squares[i] = difference * difference;
    }
    errors[0] = errors[1], errors[1] = errors[2], errors[2] = errors[3];
    errors[3] = (squares[0] + squares[1]) + (squares[2] + squares[3]);
  }

  DEVICE float error() const { return (errors[0] + errors[1]) + (errors[2] + errors[3]); }
  DEVICE Encoded encoded() const { return {{low, high}, __float_as_uint(scale * 0x1p-120f) >> 20 | INTEGERS << 7}; }
};

template <bool MIXED, class Type>
__device__ __noinline__ Encoded carefully(Block<Type> x, float tensor_scale) {
  if (x.peak() == 0) return {};
  const float peak = x.peak() / tensor_scale;
  Attempt<false> floats(peak);
  Attempt<true> integers(peak);
  Block<Type> rest = x;
#pragma unroll 1
  for (int four = 0; four < 4; ++four) {
    float a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = fabsf(rest[i]) / tensor_scale;
    floats.add(a);
    if (MIXED) integers.add(a);
#pragma unroll
    for (int i = Type::BYTES; i < rest.WORDS; ++i) rest.words[i - Type::BYTES] = rest.words[i];
  }
  const Encoded best = !MIXED || floats.error() < integers.error() ? floats.encoded() : integers.encoded();
  if ((best.scale_byte & 0x7F) == 0) return {};  // so that zero padding equals quantized zeros
  return {{x.with_signs(best.nibbles[0], 0), x.with_signs(best.nibbles[1], 1)}, best.scale_byte};
}

// A reciprocal in two parts. The first is rounded down, so that the second is not negative and -0 keeps its sign.
// Quotients are correctly rounded if the divisor has only a few bits.
struct Reciprocal {
  float high, low;
  DEVICE float times(float x) const { return fmaf(x, high, x * low); }
};

// Values are divided by this as well as by the tensor scale. That brings float32's subnormals within reach of
// one multiplication, and their fixed step rounds for free.
constexpr float SHRINK = 0x1p33f;

struct TensorScale {
  float value, divisor, nearest;
  Reciprocal reciprocal;

  // Outside this range a remainder could underflow. The reciprocal is then NaN, which no block takes for ordinary.
  DEVICE TensorScale(float g) : value(g), divisor(g * SHRINK), nearest(__frcp_rn(divisor)) {
    if (!(g >= 0x1p-60f && g <= 0x1p50f)) nearest = __uint_as_float(0x7FFFFFFF);
    const float high = __uint_as_float(__float_as_uint(nearest) - (fmaf(-divisor, nearest, 1) < 0));
    reciprocal = {high, fmaf(-divisor, high, 1) * nearest};
  }

  // For float32, the first quotient's remainder is exact and corrects it. For 16-bit values, two parts can miss by a
  // last bit, but never next to a number of eight bits, which is where bytes change. The tests try every such case.
  template <class Type>
  DEVICE float divide(float x) const {
    if (Type::BYTES == 2) return reciprocal.times(x);
    const float first = x * nearest;
    return fmaf(-fmaf(first, divisor, -x), nearest, first);
  }
};

// Entry k, less the bits of a number whose mantissa is 1 + k/8, gives the bits of its reciprocal, rounded down.
__device__ constexpr u32 reciprocal_entry(u32 k) { return 0x7E000000 + (1 << 27) / (8 + k) + (k << 20); }
__constant__ u32 RECIPROCALS[] = {reciprocal_entry(0), reciprocal_entry(1), reciprocal_entry(2), reciprocal_entry(3),
                                  reciprocal_entry(4), reciprocal_entry(5), reciprocal_entry(6), reciprocal_entry(7)};

struct BlockScale {
  u32 bits;
  float inverse;

  // Veltkamp's split rounds to E4M3's four bits.
  DEVICE BlockScale(float shrunk_peak, double top, u32 reciprocals) {
    const float high = SHRINK / top, wanted = Reciprocal{high, float(SHRINK / top - high)}.times(shrunk_peak);
    bits = __float_as_uint(fmaf(wanted, 0x1p20f, -fmaf(wanted, 0x1p20f, -wanted)));
    inverse = __uint_as_float(__shfl_sync(~0u, reciprocals, bits >> 20) - bits);
  }

  DEVICE float value() const { return __uint_as_float(bits); }
  DEVICE u32 byte() const { return (bits >> 20) - (120 << 3); }

  DEVICE Reciprocal for_shrunk() const {
    const float high = inverse * SHRINK;
    return {high, fmaf(-value(), inverse, 1) * high};
  }
};

// The two candidates' squared errors, shrunk. They need not be exact: near a midpoint, either code is as far away.
DEVICE float error_of_floats(const float (&a)[16], BlockScale scale) {
  float error = 0;
#pragma unroll
  for (const float x : a) {
    const float large = x * (scale.inverse * 0x1p-93f);  // Its last bit is worth one step of E2M1.
    const float element = large - fmaf(-x, scale.inverse * 0x1p-115f, large);
    const float difference = fmaf(-element, scale.value() * 0x1p115f, x);
    error = fmaf(difference, difference, error);
  }
  return error;
}

DEVICE float error_of_integers(const float (&a)[16], BlockScale scale) {
  float error = 0;
#pragma unroll
  for (const float x : a) {
    const float difference = fmaf(-(x * (scale.inverse * 0x1p-116f)), scale.value() * 0x1p116f, x);
    error = fmaf(difference, difference, error);
  }
  return error;
}

#if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000
// Returns the nibbles of eight values. Blackwell converts to E2M1 itself.
template <class Type>
DEVICE u32 nibbles_of(const Block<Type>& x, const float* u, int half, bool integers) {
  u32 floats, whole = 0;
  asm("{ .reg .b8 b0, b1, b2, b3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b0, %2, %1;\n cvt.rn.satfinite.e2m1x2.f32 b1, %4, %3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b2, %6, %5;\n cvt.rn.satfinite.e2m1x2.f32 b3, %8, %7;\n"
      "mov.b32 %0, {b0, b1, b2, b3}; }"
      : "=r"(floats) : "f"(u[0]), "f"(u[1]), "f"(u[2]), "f"(u[3]), "f"(u[4]), "f"(u[5]), "f"(u[6]), "f"(u[7]));
#pragma unroll
  for (int i = 7; i >= 0; --i) whole = 16 * whole + __float_as_uint(fabsf(u[i]) * 0x1p-149f);
  return integers ? whole | floats & 0x88888888 : floats;
}
#else
// Returns the nibbles of eight values. Adding a large number leaves the count of steps in the low bits. A code is
// that count plus twice the sum's exponent, whose bias the large number's own low bits cancel.
template <class Type>
DEVICE u32 nibbles_of(const Block<Type>& x, const float* u, int half, bool integers) {
  const float smallest_normal = integers ? 4 : 1, large = integers ? 0x1p21f + 53 : 0x1p22f + 107;
  u32 bytes[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto rounded = [&](float value) {
      return __float_as_uint(fmaf(binade_of(fmaxf(fabsf(value), smallest_normal)), large, fabsf(value)));
    };
    const u32 pair = rounded(u[2 * i]) + 16 * rounded(u[2 * i + 1]);
    bytes[i] = pair + (pair >> 22);
  }
  return x.with_signs(pick_bytes(pick_bytes(bytes[0], bytes[1], 0x40), pick_bytes(bytes[2], bytes[3], 0x40), 0x5410), half);
}
#endif

// A whole warp calls this. In lane i, `reciprocals` is entry i % 8 of the table.
template <bool MIXED, class Type>
DEVICE Encoded encode(const Block<Type>& x, const TensorScale& tensor_scale, u32 reciprocals) {
  float a[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) a[i] = tensor_scale.divide<Type>(x[i]);
  const float peak = tensor_scale.divide<Type>(x.peak());
  bool ordinary = peak >= 0.125f / SHRINK && peak <= 2750 / SHRINK, integers = false;
  BlockScale scale(peak, 6, reciprocals);
  if (MIXED) {
    const BlockScale other(peak, 7, reciprocals);
    const float gain = error_of_floats(a, scale) - error_of_integers(a, other);
    // The emulator's difference is within 30·2⁻²³ of the peak's square from this one. Closer calls are left to it.
    ordinary &= fabsf(gain) > 0x1p-18f * peak * peak;
    integers = gain > 0;
    if (integers) scale = other;
  }
  const Reciprocal reciprocal = scale.for_shrunk();
#pragma unroll
  for (float& value : a) value = reciprocal.times(value);
  const Encoded block = {{nibbles_of(x, a, 0, integers), nibbles_of(x, a + 8, 1, integers)},
                         scale.byte() + (integers ? 0x80 : 0)};
  return ordinary ? block : carefully<MIXED>(x, tensor_scale.value);
}
