#include "headrace/codegen/cuda_prelude.h"

#include <string>

#include "headrace/base/text.h"

namespace headrace::codegen {
namespace {

// The approximations are within 2 ulp, and call no routine.
constexpr std::string_view kCudaIntrinsics = R"cuda(
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
template <class Word> DEVICE Word read(const void* p) { return *(const Word*)p; }
template <class Word> DEVICE void write(void* p, Word x) { *(Word*)p = x; }
DEVICE char* dynamic_shared() {
  extern __shared__ uint4 words[];
  return (char*)words;
}
DEVICE float rough_quotient(float a, float b) {
  float q;
  asm("div.full.f32 %0, %1, %2;" : "=f"(q) : "f"(a), "f"(b));
  return q;
}
DEVICE float rough_root(float x) {
  float root;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
}
DEVICE float rough_reciprocal(float x) {  // of an x from 1 on, and 0 in place of a denormal
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE float rough_power_of_two(float x) {  // 0 in place of a denormal
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE float from_f16_bits(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
DEVICE unsigned short to_f16_bits(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#if __CUDA_ARCH__ >= 800
#define HAS_AMPERE_INTRINSICS
DEVICE float round_to_bf16(float x) {  // the upper of a pair whose lower is 0
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  return __uint_as_float(pair);
}
DEVICE float maximum(float a, float b) {
  float most;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(most) : "f"(a), "f"(b));
  return most;
}
#endif
)cuda";

// A narrow type is held widened. Signed overflow is undefined, so integers compute as unsigned.
constexpr std::string_view kCudaValues = R"(
typedef long long int64;
typedef unsigned long long uint64;
typedef float f32, bf16, f16;
typedef double f64;
typedef bool boolean;
typedef int i32, i8, u8, i16;
typedef int64 i64;

#ifndef HAS_AMPERE_INTRINSICS
DEVICE float round_to_bf16(float x) {
  const unsigned bits = __float_as_uint(x);
  return __uint_as_float(x == x ? (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000 : 0x7fc00000);
}
#endif
#define to_f32(x) (float)(x)
#define to_f64(x) (double)(x)
#define to_boolean(x) ((x) != 0)
#define to_i32(x) (int)(x)
#define to_i64(x) (int64)(x)
#define to_bf16(x) round_to_bf16((float)(x))
#define to_f16(x) from_f16_bits(to_f16_bits((float)(x)))
#define to_i8(x) (signed char)(int)(x)
#define to_u8(x) (unsigned char)(int)(x)
#define to_i16(x) (short)(int)(x)

template <class T> DEVICE T wrapping(T x) { return x; }
DEVICE unsigned wrapping(int x) { return x; }
DEVICE uint64 wrapping(int64 x) { return x; }
template <class T> DEVICE T negated(T x) { return -wrapping(x); }
template <class T> DEVICE T magnitude(T x) { return x < 0 ? negated(x) : x; }
DEVICE float magnitude(float x) { return fabsf(x); }
DEVICE double magnitude(double x) { return fabs(x); }
template <class T> DEVICE T inverted(T x) { return ~x; }
DEVICE bool inverted(bool x) { return !x; }
template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
)";

// CUDA's own float division and square root call a routine, and its sine indexes local memory.
// One step of Newton's method makes an approximation exact wherever the true result is a float. It
// is left out where it changes nothing or gives NaN, as at zeros and infinities.
constexpr std::string_view kCudaMath = R"(
DEVICE float refined(float rough, float step) {
  const float better = rough + step;
  return better < rough || better > rough ? better : rough;
}
DEVICE float quotient(float a, float b) {
  const float q = rough_quotient(a, b);
  return refined(q, rough_quotient(fmaf(-q, b, a), b));
}
DEVICE float root(float x) {
  const float r = rough_root(x);
  return refined(r, rough_quotient(fmaf(-r, r, x), r + r));
}
// For data in half precision it takes three instructions and not eight, and is off by up to 2 |x| ulp
// more. Squaring keeps denormals.
template <bool is_half> DEVICE float exponential(float x) {
  if constexpr (!is_half) return expf(x);
  const float root = rough_power_of_two(x * 0.72134752f);
  return root * root;
}
template <bool is_half> DEVICE float sigmoid(float x) { return rough_reciprocal(1 + exponential<is_half>(-x)); }
DEVICE double quotient(double a, double b) { return a / b; }
DEVICE double root(double x) { return sqrt(x); }
template <bool> DEVICE double exponential(double x) { return exp(x); }
template <bool> DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// 1 / pi, 24 bits at a time, so that a float's product with each is exact.
__constant__ double inverse_pi[] = {0x517cc1p-24, 0xb72722p-48, 0x0a94fep-72, 0x13abe8p-96,
                                    0xfa9a6ep-120, 0xe06db1p-144, 0x4acc9ep-168, 0x21c820p-192};
// sin(x + shift pi) is +-sin(rest), where rest is x + shift pi less the nearest multiple of pi.
DEVICE float shifted_sine(float x, float shift) {
  const float rounder = 12582912;  // adding it leaves the nearest integer in the low bits
  float turns = (shift == 0 ? x * 0.318309886f : fmaf(x, 0.318309886f, shift)) + rounder;
  const float count = turns - rounder - shift;
  float rest = fmaf(-count, 0x1.846988p-47f, fmaf(-count, 0x1.4442dp-23f, fmaf(-count, 0x1.921fb4p+1f, x)));
  if (fabsf(x) > 8192) {
    double fraction = shift, whole = 0;
    NO_UNROLL for (int i = 0; i < 8; ++i) {
      const double term = x * inverse_pi[i];
      fraction += term - 2 * rint(term / 2);
      whole += rint(fraction);
      fraction -= rint(fraction);
    }
    turns = (float)whole + rounder;
    rest = (float)(fraction * 3.141592653589793);
  }
  const float square = rest * rest;
  float series = 1.0f / 6227020800;
  series = fmaf(series, square, -1.0f / 39916800);
  series = fmaf(series, square, 1.0f / 362880);
  series = fmaf(series, square, -1.0f / 5040);
  series = fmaf(series, square, 1.0f / 120);
  series = fmaf(series, square, -1.0f / 6);
  const float value = rest * fmaf(series, square, 1);
  return __uint_as_float(__float_as_uint(value) ^ (__float_as_uint(turns) << 31));
}
DEVICE float sine(float x) { return shifted_sine(x, 0); }
DEVICE float cosine(float x) { return shifted_sine(x, 0.5f); }
DEVICE double sine(double x) { return sin(x); }
DEVICE double cosine(double x) { return cos(x); }
)";

constexpr std::string_view kCudaIndices = R"(
struct Divisor { int64 size, multiplier, shift; };
DEVICE unsigned high_product(unsigned a, unsigned b) { return __umulhi(a, b); }
DEVICE uint64 high_product(uint64 a, uint64 b) { return __umul64hi(a, b); }
template <class Index> DEVICE Index divide(Index n, const Divisor& by) {
  return (high_product(n, (Index)by.multiplier) + n) >> (int)by.shift;
}
// Divides n, and returns the remainder.
template <class Index> DEVICE Index split_off(Index& n, const Divisor& by) {
  const Index whole = n;
  n = divide(n, by);
  return whole - n * (Index)by.size;
}
template <class Index> DEVICE Index least(Index a, Index b) { return a < b ? a : b; }
)";

// A vector keeps its elements packed as they are in memory, so that a row takes few registers.
constexpr std::string_view kCudaVectors = R"(
struct bf16_bits { unsigned short bits; };
struct f16_bits { unsigned short bits; };
template <int bytes> struct Unsigned;
template <> struct Unsigned<1> { typedef unsigned char Type; };
template <> struct Unsigned<2> { typedef unsigned short Type; };
template <> struct Unsigned<4> { typedef unsigned Type; };
template <> struct Unsigned<8> { typedef uint64 Type; };

template <class T> DEVICE T decode(uint64 bits, T*) { return (T)bits; }
DEVICE bool decode(uint64 bits, bool*) { return bits != 0; }
DEVICE float decode(uint64 bits, float*) { return __uint_as_float((unsigned)bits); }
DEVICE double decode(uint64 bits, double*) { return __longlong_as_double((int64)bits); }
DEVICE float decode(uint64 bits, bf16_bits*) { return __uint_as_float((unsigned)bits << 16); }
DEVICE float decode(uint64 bits, f16_bits*) { return from_f16_bits((unsigned short)bits); }
template <class T, class V> DEVICE uint64 encode(V x, T*) { return (typename Unsigned<sizeof(T)>::Type)x; }
DEVICE uint64 encode(float x, float*) { return __float_as_uint(x); }
DEVICE uint64 encode(double x, double*) { return __double_as_longlong(x); }
DEVICE uint64 encode(float x, bf16_bits*) { return __float_as_uint(x) >> 16; }
DEVICE uint64 encode(float x, f16_bits*) { return to_f16_bits(x); }

template <class T> DEVICE auto load_one(T* p) { return decode(read<typename Unsigned<sizeof(T)>::Type>(p), p); }
template <class T, class V> DEVICE void store_one(T* p, V x) {
  write(p, (typename Unsigned<sizeof(T)>::Type)encode(x, p));
}

// It starts as zeros. Only an element of four bytes or more may be set twice.
template <class T, int width> struct Vector {
  static constexpr int size = sizeof(T), bytes = size * width;
  typedef typename Unsigned<size>::Type Bits;
  unsigned words[(bytes + 3) / 4];

  DEVICE uint64 bits(int e) const {
    if constexpr (size == 8) return words[2 * e] | (uint64)words[2 * e + 1] << 32;
    else return (Bits)(words[e * size / 4] >> 8 * (e * size % 4));
  }
  DEVICE void set_bits(int e, uint64 x) {
    if constexpr (size == 8) words[2 * e] = (unsigned)x, words[2 * e + 1] = (unsigned)(x >> 32);
    else if constexpr (size == 4) words[e] = (unsigned)x;
    else if constexpr (size == 2) words[e / 2] = __byte_perm(words[e / 2], (unsigned)x, e % 2 ? 0x5410 : 0x3254);
    else words[e / 4] |= (unsigned)x << 8 * (e % 4);
  }
  DEVICE auto get(int e) const { return decode(bits(e), (T*)0); }
  template <class V> DEVICE void set(int e, V x) { put(e, x, (T*)0); }
  template <class V> DEVICE void put(int e, V x, void*) { set_bits(e, encode(x, (T*)0)); }
  DEVICE void put(int e, float x, bf16_bits*) {  // with no shift
    words[e / 2] = __byte_perm(words[e / 2], __float_as_uint(x), e % 2 ? 0x7610 : 0x3276);
  }

  template <class Index> DEVICE void load(T* p, Index stride, int count) {
    UNROLL for (int e = 0; e < width; ++e) if (e < count) set_bits(e, read<Bits>(p + e * stride));
  }
  template <class Index> DEVICE void store(T* p, Index stride, int count) const {
    UNROLL for (int e = 0; e < width; ++e) if (e < count) write(p + e * stride, (Bits)bits(e));
  }
  DEVICE void load(T* p, int count) {
    if (count < width) return load(p, 1, count);
    if constexpr (bytes >= 16) {
      UNROLL for (int i = 0; i < bytes / 4; i += 4) {
        const uint4 x = read<uint4>((unsigned*)p + i);
        words[i] = x.x, words[i + 1] = x.y, words[i + 2] = x.z, words[i + 3] = x.w;
      }
    } else if constexpr (bytes == 8) {
      const uint2 x = read<uint2>(p);
      words[0] = x.x, words[1] = x.y;
    } else {
      words[0] = read<typename Unsigned<bytes>::Type>(p);
    }
  }
  DEVICE void store(T* p, int count) const {
    if (count < width) return store(p, 1, count);
    if constexpr (bytes >= 16) {
      UNROLL for (int i = 0; i < bytes / 4; i += 4)
        write((unsigned*)p + i, uint4{words[i], words[i + 1], words[i + 2], words[i + 3]});
    } else if constexpr (bytes == 8) {
      write(p, uint2{words[0], words[1]});
    } else {
      write(p, (typename Unsigned<bytes>::Type)words[0]);
    }
  }
};
)";

// Each has one order, whatever the timing, and every lane of a row ends with the same bits.
constexpr std::string_view kCudaReductions = R"(
template <class T> struct sum_of {
  T value = 0;
  DEVICE void add(T x) { value += x; }
};
template <class T> struct max_of {
  T value = __uint_as_float(0xff800000);
  DEVICE void add(T x) { value = maximum(value, x); }
};
template <int lanes, class Reduction> DEVICE void across_warp(Reduction& r) {
  UNROLL for (int other = lanes / 2; other > 0; other /= 2) r.add(__shfl_xor_sync(0xffffffff, r.value, other));
}
// The first group gets the totals.
template <int lanes, int groups, class T, int width> DEVICE void add_across_groups(T (&sums)[width]) {
  if constexpr (groups > 1) {
    __shared__ T upper[width][lanes * groups / 2];
    NO_UNROLL for (unsigned half = lanes * groups / 2; half >= lanes; half /= 2) {
      if (threadIdx.x >= half && threadIdx.x < 2 * half) {
        UNROLL for (int e = 0; e < width; ++e) upper[e][threadIdx.x - half] = sums[e];
      }
      __syncthreads();
      if (threadIdx.x < half) {
        UNROLL for (int e = 0; e < width; ++e) sums[e] += upper[e][threadIdx.x];
      }
      __syncthreads();
    }
  }
}
)";

}  // namespace

std::string_view cuda_intrinsics() { return kCudaIntrinsics; }

std::string_view cuda_prelude() {
  static const std::string text =
      concat(kCudaValues, kCudaMath, kCudaIndices, kCudaVectors, kCudaReductions);
  return text;
}

}  // namespace headrace::codegen
