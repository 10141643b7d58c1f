// What the kernels share: the types of inputs and outputs, asynchronous copies, and the decoding of nibbles.
// No CUDA header is needed. Every file must be compiled with --fmad=false and --ftz=false.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;

#define DEVICE __device__ __forceinline__

constexpr float LARGEST_FLOAT = 0x1.fffffep127f;

// Nibble i of the selector picks byte i of the result from the eight bytes of `low` and `high`. With bit 3 set,
// it fills the byte with that one's top bit.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
}

// The larger magnitude in each half of two pairs, with any sign.
#if __CUDA_ARCH__ >= 860
#define LARGER_MAGNITUDES(type) "max.xorsign.abs." type " %0, %0, %1;"
#else
#define LARGER_MAGNITUDES(type) "{ .reg .b32 a, b; abs." type " a, %0; abs." type " b, %1; max." type " %0, a, b; }"
#endif

struct Float32 {
  static constexpr int BYTES = 4;
  static DEVICE float widen(u32 word, int) { return __uint_as_float(word); }
  static DEVICE u32 larger_magnitudes(u32 a, u32 b) { return __float_as_uint(fmaxf(fabsf(widen(a, 0)), fabsf(widen(b, 0)))); }
};

// In the 16-bit types a word is a pair. Byte c of HIGH[t] and of LOW[t] make up magnitude code c of block
// type t. A scale's seven bits, moved up by SCALE_SHIFT, are the scale divided by SCALE_BIAS.
struct Float16 {
  static constexpr int BYTES = 2, SCALE_SHIFT = 7;
  static constexpr u32 SCALE_BIAS = 0x5C005C00;  // 2^8, twice
  static constexpr i64 HIGH[2] = {0x464442403E3C3800, 0x4746454442403C00}, LOW[2] = {0, 0};

  static DEVICE float widen(u32 pair, int index) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(pair >> 16 * index)));
    return value;
  }
  static DEVICE u32 narrow(float first, float second) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
  }
  static DEVICE u32 larger_magnitudes(u32 a, u32 b) {
    asm(LARGER_MAGNITUDES("f16x2") : "+r"(a) : "r"(b));
    return a;
  }
  static DEVICE u32 multiply(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static DEVICE float4 mma(uint4 a, uint2 b, float4 c) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return c;
  }
};

struct BFloat16 {
  static constexpr int BYTES = 2, SCALE_SHIFT = 4;
  static constexpr u32 SCALE_BIAS = 0x7B807B80;  // 2^120, twice
  static constexpr i64 HIGH[2] = {0x404040403F3F3F00, 0x4040404040403F00};
  static constexpr i64 LOW[2] = {i64(0xC0804000C0800000), i64(0xE0C0A08040008000)};

  static DEVICE float widen(u32 pair, int index) { return __uint_as_float(index ? pair & 0xFFFF0000 : pair << 16); }
  static DEVICE u32 narrow(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
  }
  static DEVICE u32 larger_magnitudes(u32 a, u32 b) {
    asm(LARGER_MAGNITUDES("bf16x2") : "+r"(a) : "r"(b));
    return a;
  }
  static DEVICE u32 multiply(u32 a, u32 b) {  // sm_80 has no mul.bf16x2. Adding -0 changes nothing.
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
    return a;
  }
  static DEVICE float4 mma(uint4 a, uint2 b, float4 c) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return c;
  }
};

// An array of results, whose type is chosen at the launch. An index counts values, and is aligned to what is put there.
struct Output {
  enum { FLOAT32, FLOAT16, BFLOAT16 };
  void* values;
  int type;

  DEVICE u32 narrow(float first, float second) const {
    return type == FLOAT16 ? Float16::narrow(first, second) : BFloat16::narrow(first, second);
  }
  template <class Wide, class Narrow>
  DEVICE void put_either(i64 index, Wide wide, Narrow narrowed) const {
    if (type == FLOAT32) *reinterpret_cast<Wide*>(static_cast<float*>(values) + index) = wide;
    else *reinterpret_cast<Narrow*>(static_cast<u16*>(values) + index) = narrowed;
  }
  DEVICE void put(i64 index, float x) const { put_either(index, x, u16(narrow(x, x))); }
  DEVICE void put(i64 index, float2 v) const { put_either(index, v, narrow(v.x, v.y)); }
  DEVICE void put(i64 index, float4 v) const { put_either(index, v, uint2{narrow(v.x, v.y), narrow(v.z, v.w)}); }
};

// A tensor scale is in the device's memory if the host has not waited for it.
DEVICE float multiplier(const float* held, float given) { return held ? *held : given; }

// Where a scale goes in Blackwell's tiles of 128 rows and 4 columns.
DEVICE i64 swizzled_offset(u32 row, u32 column, u32 columns) {
  return 512 * i64(row / 128 * ((columns + 3) / 4) + column / 4) + (row % 32 * 16 + row / 32 % 4 * 4 + column % 4);
}

// Turns one block's nibbles into element times scale, which has 7 bits and so is exact in either type.
// NVFP4 is MixFP4 whose type bits are all zero, so this reads both.
template <class Type>
struct Decoder {
  i64 high, low;
  u32 scale;

  DEVICE Decoder(u32 scale_byte) {
    constexpr i64 high_0 = Type::HIGH[0], high_1 = Type::HIGH[1], low_0 = Type::LOW[0], low_1 = Type::LOW[1];
    const bool integers = scale_byte >= 0x80;
    high = integers ? high_1 : high_0;
    low = integers ? low_1 : low_0;
    scale = Type::multiply((scale_byte & 0x7F) * (0x10001 << Type::SCALE_SHIFT), Type::SCALE_BIAS);
  }

  // Returns nibbles 0 to 3 of a word as two pairs, or with `upper` nibbles 4 to 7.
  DEVICE uint2 four(u32 nibbles, bool upper) const {
    const u32 codes = (nibbles & 0x77777777) >> 16 * upper;
    const u32 signs = pick_bytes(nibbles << 4, nibbles, upper ? 0x7362 : 0x5140);
    const u32 highs = pick_bytes(high, high >> 32, codes) | (signs & 0x80808080);
    constexpr bool has_lows = Type::LOW[0] != 0;
    const u32 lows = has_lows ? pick_bytes(low, low >> 32, codes) : 0;
    return {Type::multiply(pick_bytes(lows, highs, 0x5140), scale),
            Type::multiply(pick_bytes(lows, highs, 0x7362), scale)};
  }
};

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts a copy of 16 aligned bytes to shared memory.
DEVICE void copy_async(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(to), "l"(from) : "memory");
}

DEVICE void copy_async(void* to, const void* from) { copy_async(shared_address(to), from); }

// The same, but it may be told to read nothing, and write zeros.
DEVICE void copy_async_or_zero(u32 to, const void* from, bool zero) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
               : : "r"(to), "l"(from), "r"(u32(zero)) : "memory");
}

// The same, but only the first `wanted` bytes are read, and the rest become zero.
DEVICE void copy_async(void* to, const void* from, int wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               : : "r"(shared_address(to)), "l"(from), "r"(min(max(wanted, 0), 16)) : "memory");
}

// The same, for 8 aligned bytes.
DEVICE void copy_eight_async(u32 to, const void* from, int wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
               : : "r"(to), "l"(from), "r"(min(max(wanted, 0), 8)) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits until at most the latest PENDING groups of this thread's copies are in flight.
template <int PENDING>
DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory"); }
