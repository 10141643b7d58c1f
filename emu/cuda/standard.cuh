// NVRTC has no C library. This stands in for the headers that users' kernels include most.
#ifndef HWBED_STANDARD
#define HWBED_STANDARD

#define HWBED_INTEGER(type, bits) \
  typedef signed type int##bits##_t; \
  typedef unsigned type uint##bits##_t; \
  namespace std { using ::int##bits##_t; using ::uint##bits##_t; }
HWBED_INTEGER(char, 8)
HWBED_INTEGER(short, 16)
HWBED_INTEGER(int, 32)
HWBED_INTEGER(long long, 64)
typedef long long intptr_t;
typedef unsigned long long uintptr_t;
typedef unsigned int uint;
typedef unsigned short ushort;
namespace std {
using ::size_t, ::uintptr_t, ::memcpy, ::abs, ::fabs, ::fmax, ::fmin, ::isnan, ::isinf, ::isfinite, ::signbit;
using ::ptrdiff_t, ::exp, ::log, ::pow, ::fma, ::tanh, ::trunc, ::nearbyint, ::fabsf, ::fmaxf, ::fminf;
using ::floor, ::ceil, ::round, ::rint, ::copysign, ::sqrt, ::exp2, ::log2, ::ldexp, ::frexp;
}

// Kernels choose their instructions by these.
#ifndef CUDA_VERSION
#define CUDA_VERSION (__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)
#endif
#ifndef CUDART_VERSION
#define CUDART_VERSION CUDA_VERSION
#endif

#define CHAR_BIT 8
#define INT8_MIN (-128)
#define INT64_MAX 9223372036854775807LL
#define UINT64_MAX 18446744073709551615ULL
#define INT8_MAX 127
#define UINT8_MAX 255
#define INT16_MAX 32767
#define UINT16_MAX 65535
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295U
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FFFFFFF)

#endif
