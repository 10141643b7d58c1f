// What the expressions of test_ptx_arithmetic.py use. NVRTC and g++ both read this.
#ifdef __CUDACC__
#define INLINE __device__ inline
#else
#define INLINE inline
#include <cfenv>
#include <cmath>
#include <cstring>
#endif

typedef unsigned long long U;
typedef unsigned u32;
typedef long long i64;

template <class To, class From>
INLINE To as(From x) {
  To y = 0;
  memcpy(&y, &x, sizeof y < sizeof x ? sizeof y : sizeof x);
  return y;
}
INLINE U bits(float x) { return x != x ? 1234 : as<u32>(x); }
INLINE U bits(double x) { return x != x ? 1234 : as<U>(x); }
#define F(x) as<float>(x)
#define D(x) as<double>(x)

#ifndef __CUDACC__
#define ROUNDING(mode, x) [&] { \
    fesetround(mode); \
    volatile U va = a, vb = b, vc = c; \
    volatile float r = [](U a, U b, U c) { return x; }(va, vb, vc); \
    fesetround(FE_TONEAREST); \
    return bits(r); \
  }()

// prmt, bfe and bfi, a byte or a bit at a time
U pick(U x, U y, U selector) {
  U all = y << 32 | u32(x), r = 0;
  for (int i = 0; i < 4; ++i) {
    const int n = selector >> 4 * i & 15, v = all >> 8 * (n & 7) & 255;
    r |= U(n & 8 ? v / 128 * 255 : v) << 8 * i;
  }
  return r;
}
U field(U x, unsigned char at, unsigned char length, bool sign) {
  const U top = sign && length && x >> (at + length > 32 ? 31 : at + length - 1) & 1;
  U r = 0;
  for (int i = 0; i < 32; ++i) r |= (i < length && at + i < 32 ? x >> (at + i) & 1 : top) << i;
  return r;
}
U insert(U f, u32 into, unsigned char at, int length) {
  for (int i = 0; i < length && at + i < 32; ++i) into = (into & ~(1u << (at + i))) | (f >> i & 1) << (at + i);
  return into;
}

template <class T>
T clamped(long double x, long double low, long double high) { return x != x ? 0 : x < low ? low : x > high ? high : x; }
float ftz(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }
#endif
