// Vector mathematics for generated C++.
//
// Functions come from the C library, but for five in f32 that are faster inline: libmvec's sin,
// cos and tanh take nearly twice as long, and its exp, which sigmoid would also call, takes over
// ten times as long once a lane is out of range, as masked attention scores are.
#include "headrace/codegen/cpp_math.h"

#include <string>
#include <string_view>

#include "headrace/base/text.h"

namespace headrace::codegen {
namespace {

constexpr std::string_view kAbs = R"(
INLINE f32 abs(f32 x) { return (f32)((i32)x & __INT32_MAX__); }
INLINE f64_half abs(f64_half x) { return (f64_half)((i64_half)x & __INT64_MAX__); }
template <class V> INLINE V abs(V x) { return x < 0 ? -x : x; }
)";

// Equal values can differ only in the sign of zero, and -0 counts as the smaller.
constexpr std::string_view kMaximum = R"(
template <class V> INLINE V maximum(V a, V b) {
  typedef decltype(a < b) Bits;
  return (V)(((Bits)(a > b ? a : b) & (Bits)(b > a ? b : a)) | (a != a) | (b != b));
}
)";

constexpr std::string_view kMinimum = R"(
template <class V> INLINE V minimum(V a, V b) {
  typedef decltype(a < b) Bits;
  return (V)((Bits)(a < b ? a : b) | (Bits)(b < a ? b : a));
}
)";

// Combines a register's lanes as a tree.
constexpr std::string_view kFold = R"(
template <int first, int count, class V, class F> INLINE auto fold(V x, F combine) {
  if constexpr (count == 1) return x[first];
  else return combine(fold<first, count / 2>(x, combine), fold<first + count / 2, count / 2>(x, combine));
}
template <class V, class F> INLINE auto fold(V x, F combine) {
  return splat(fold<0, sizeof x / sizeof x[0]>(x, combine));
}
)";

// Each short block is summed plainly, and what its addition to the total rounds away is kept apart
// (Knuth's two-sum), so the error does not grow with the row. An infinite total has no error.
constexpr std::string_view kSum = R"(
template <class V> struct Sum {
  V block{}, total{}, error{};
  METHOD void add(V x) { block += x; }
  METHOD void add(V x, decltype(x < x) counts) { block += counts ? x : V{}; }
  METHOD void end_block() {
    const V sum = total + block, taken = sum - total;
    error += (total - (sum - taken)) + (block - taken);
    total = sum, block = V{};
  }
  METHOD auto result() {
    return fold(error == error ? total + error : total, [](auto a, auto b) { return a + b; });
  }
};
)";

constexpr std::string_view kMax = R"(
template <class V> struct Max {
  V most = V{} - __builtin_inff();
  decltype(most < most) is_nan{};
  METHOD void add(V x) { most = x > most ? x : most, is_nan |= x != x; }
  METHOD void add(V x, decltype(x < x) counts) { add(counts ? x : most); }
  METHOD void end_block() {}
  METHOD auto result() {
    return fold((V)((decltype(is_nan))most | is_nan), [](auto a, auto b) { return a > b || a != a ? a : b; });
  }
};
)";

constexpr std::string_view kReduce = R"(
template <class R> INLINE void reduce(R& r, f32 x) { r.add(x); }
template <class R> INLINE void reduce(R& r, f64 x) { r.add(x.low), r.add(x.high); }
template <class R> INLINE void reduce(R& r, f32 x, int64 count) { r.add(x, first_lanes(count)); }
template <class R> INLINE void reduce(R& r, f64 x, int64 count) {
  const i64 counts = convert<i64>(first_lanes(count));
  r.add(x.low, counts.low != 0), r.add(x.high, counts.high != 0);
}
)";

// Vector extensions have no square root and no fused multiply-add, and the headers that do take
// longer to parse than a batch of kernels takes to build.
constexpr std::string_view kSqrt = R"(
#if defined(__AVX__)
INLINE f32 sqrt(f32 x) { asm("vsqrtps %0, %0" : "+v"(x)); return x; }
INLINE f64_half sqrt(f64_half x) { asm("vsqrtpd %0, %0" : "+v"(x)); return x; }
#elif defined(__SSE2__)
INLINE f32 sqrt(f32 x) { asm("sqrtps %0, %0" : "+x"(x)); return x; }
INLINE f64_half sqrt(f64_half x) { asm("sqrtpd %0, %0" : "+x"(x)); return x; }
#elif defined(__aarch64__)
INLINE f32 sqrt(f32 x) { asm("fsqrt %0.4s, %0.4s" : "+w"(x)); return x; }
INLINE f64_half sqrt(f64_half x) { asm("fsqrt %0.2d, %0.2d" : "+w"(x)); return x; }
#else
INLINE f32 sqrt(f32 x) { for (int i = 0; i < lanes; ++i) x[i] = __builtin_sqrtf(x[i]); return x; }
INLINE f64_half sqrt(f64_half x) { return f64_half{__builtin_sqrt(x[0]), __builtin_sqrt(x[1])}; }
#endif
)";

constexpr std::string_view kMultiplyAdd = R"(
INLINE f32 multiply_add(f32 a, f32 b, f32 c) {
#if defined(__FMA__) && defined(__clang__)
  asm("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "v"(c));
  return a;
#elif defined(__FMA__)
  asm("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
  return a;
#elif defined(__aarch64__)
  asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  return c;
#else
  return a * b + c;
#endif
}
)";

// Keeps NaN.
constexpr std::string_view kAtMost = R"(
INLINE f32 at_most(f32 x, float limit) { return splat(limit) < x ? splat(limit) : x; }
)";

// e^x = 2^n (1 + fraction), for x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer and leaves
// it in the low bits. ln 2 comes in two parts, the first so short that n times it is exact.
//
// p is (e^r - 1 - r) / r^2 on |r| <= ln 2 / 2, fitted for the least worst relative error of e^r - 1
// (2^-26) by Lawson's reweighted least squares on 1000 Chebyshev nodes. The coefficients were
// rounded to f32 one at a time, lowest first, and the others refitted after each.
constexpr std::string_view kSplitExp = R"(
struct SplitExp { i32 n; f32 fraction; };
INLINE SplitExp split_exp(f32 x) {
  const f32 shift = splat(0x1.8p23f);
  const f32 shifted = multiply_add(x, splat(1.44269504f), shift);
  const f32 n = shifted - shift;
  const f32 r = multiply_add(n, splat(-1.42860682e-6f), multiply_add(n, splat(-0x1.62e4p-1f), x));
  f32 p = multiply_add(splat(0.00138706458f), r, splat(0.00836625881f));
  p = multiply_add(p, r, splat(0.0416674353f));
  p = multiply_add(p, r, splat(0.166665465f));
  p = multiply_add(p, r, splat(0.49999997f));
  return {(i32)((u32)shifted - (u32)shift), multiply_add(p, r * r, r)};
}
INLINE f32 power_of_two(i32 n) { return (f32)(((u32)n + 127) << 23); }
)";

// Scaling twice reaches infinity and the denormals with one rounding. Lanes whose result is zero,
// as under an attention mask, are not computed: underflow is slow on many processors.
constexpr std::string_view kExp = R"(
INLINE f32 exp(f32 x) {
  const i32 kept = ~(x < -104.0f);
  const SplitExp e = split_exp((f32)((i32)at_most(x, 89) & kept));
  const i32 half = e.n >> 1;
  return (f32)((i32)((e.fraction + 1) * power_of_two(half) * power_of_two(e.n - half)) & kept);
}
)";

// tanh |x| = t / (t + 2) for t = e^(2|x|) - 1, which keeps its relative accuracy near zero.
constexpr std::string_view kTanh = R"(
INLINE f32 tanh(f32 x) {
  const SplitExp e = split_exp(at_most(abs(x + x), 20));
  const f32 scale = power_of_two(e.n);
  const f32 t = multiply_add(e.fraction, scale, scale - 1);
  return (f32)((u32)(t / (t + 2)) | ((u32)x & 0x80000000));
}
)";

// For f32, 1 / (1 + e^-x) with both sides scaled by 2^-32, so that e^-x cannot overflow while the
// result is still a denormal. As in exp, a result of zero is not reached by underflow.
constexpr std::string_view kSigmoid = R"(
INLINE f32 sigmoid(f32 x) {
  const f32 one = splat(0x1p-32f);
  const SplitExp e = split_exp(at_most(-at_most(x, 20), 104));
  const f32 scale = power_of_two(e.n - 32);
  return (x < -104.0f ? f32{} : one) / multiply_add(e.fraction, scale, scale + one);
}
INLINE f64_half sigmoid(f64_half x) {
  const f64_half e = exp(-abs(x > 40 ? f64_half{} + 40 : x));
  return (x < 0 ? e : f64_half{} + 1) / (e + 1);
}
)";

// Defines `name` by glibc's libmvec from release 2.`since` on, and otherwise lane by lane.
constexpr std::string_view kFromLibrary = R"(
#if VECTOR_BYTES == 64
#define MVEC_f32 "_ZGVeN16v_"
#define MVEC_f64_half "_ZGVeN8v_"
#elif VECTOR_BYTES == 32
#define MVEC_f32 "_ZGVdN8v_"
#define MVEC_f64_half "_ZGVdN4v_"
#else
#define MVEC_f32 "_ZGVbN4v_"
#define MVEC_f64_half "_ZGVbN2v_"
#endif
#if defined(__x86_64__) && defined(__GLIBC__)
constexpr int libmvec_release = __GLIBC_MINOR__;
#else
constexpr int libmvec_release = 0;
#endif
#define FROM_LIBRARY(V, name, symbol, since)                              \
  extern "C" V vector_##symbol(V) asm(MVEC_##V #symbol) __attribute__((const)); \
  INLINE V name(V x) {                                                    \
    if constexpr (libmvec_release >= since) return vector_##symbol(x);    \
    for (unsigned i = 0; i < sizeof x / sizeof x[0]; ++i) x[i] = __builtin_##symbol(x[i]); \
    return x;                                                             \
  }
)";

// (-1)^n sin r, for x = turns pi + r, with pi in three parts and n in the last bit of `shifted`.
// The polynomial is (sin r - r) / r^3 on |r| <= pi / 2, fitted as exp's is. Its last coefficient
// was then lowered until no result is above 1, and that at pi / 2 is still 1. The library takes the
// lanes that are too large for this, and every lane where there is no fused multiply-add.
constexpr std::string_view kReducedSin = R"(
INLINE f32 reduced_sin(f32 x, f32 turns, f32 shifted) {
  f32 r = multiply_add(turns, splat(-0x1.921fb6p1f), x);
  r = multiply_add(turns, splat(0x1.ee59dap-49f), multiply_add(turns, splat(0x1.777a5cp-24f), r));
  const f32 square = r * r;
  f32 p = multiply_add(splat(2.6054993e-6f), square, splat(-0.00019809659f));
  p = multiply_add(p, square, splat(0.008333068f));
  p = multiply_add(p, square, splat(-0.1666666f));
  return (f32)((u32)multiply_add(p * square, r, r) ^ ((u32)shifted << 31));
}
template <class F> INLINE f32 unless_large(f32 x, f32 y, F library) {
  const boolean is_large = (i32)abs(x) > (i32)splat(0x1p15f);
#if !defined(__FMA__)
  return library(x);
#elif VECTOR_BYTES == 32
  if (LIKELY(__builtin_ia32_movmskps256((f32)is_large) == 0)) return y;
#else
  int any = 0;
  for (int i = 0; i < lanes; ++i) any |= is_large[i];
  if (LIKELY(any == 0)) return y;
#endif
  return is_large ? library(x) : y;
}
)";

constexpr std::string_view kSin = R"(
FROM_LIBRARY(f32, library_sin, sinf, 22)
INLINE f32 sin(f32 x) {
  const f32 shifted = multiply_add(abs(x), splat(0.318309886f), splat(0x1.8p23f));
  const f32 y = reduced_sin(abs(x), shifted - 0x1.8p23f, shifted);
  return unless_large(x, (f32)((u32)y ^ ((u32)x & 0x80000000)), [](f32 v) { return library_sin(v); });
}
)";

constexpr std::string_view kCos = R"(
FROM_LIBRARY(f32, library_cos, cosf, 22)
INLINE f32 cos(f32 x) {
  const f32 shifted = multiply_add(abs(x), splat(0.318309886f), splat(0.5f)) + 0x1.8p23f;
  const f32 y = reduced_sin(abs(x), shifted - 0x1.8p23f - 0.5f, shifted);
  return unless_large(x, y, [](f32 v) { return library_cos(v); });
}
)";

std::string f64_from_library(std::string_view name, int since) {
  return concat("FROM_LIBRARY(f64_half, ", name, ", ", name, ", ", since, ")\n");
}

PreludePiece from_library(std::string_view name, int since) {
  return {
      name,
      concat("FROM_LIBRARY(f32, ", name, ", ", name, "f, ", since, ")\n",
             f64_from_library(name, since)),
  };
}

}  // namespace

std::vector<PreludePiece> cpp_math_pieces() {
  return {
      {"abs", std::string(kAbs)},
      {"maximum", std::string(kMaximum)},
      {"minimum", std::string(kMinimum)},
      {"fold", std::string(kFold)},
      {"Sum", std::string(kSum)},
      {"Max", std::string(kMax)},
      {"reduce", std::string(kReduce)},
      {"sqrt", std::string(kSqrt)},
      {"multiply_add", std::string(kMultiplyAdd)},
      {"at_most", std::string(kAtMost)},
      {"split_exp", std::string(kSplitExp)},
      {"FROM_LIBRARY", std::string(kFromLibrary)},
      {"exp", concat(kExp, f64_from_library("exp", 22))},
      {"tanh", concat(kTanh, f64_from_library("tanh", 35))},
      {"sigmoid", std::string(kSigmoid)},
      from_library("erf", 35),
      from_library("expm1", 35),
      from_library("log", 22),
      from_library("log1p", 35),
      {"reduced_sin", std::string(kReducedSin)},
      {"sin", concat(kSin, f64_from_library("sin", 22))},
      {"cos", concat(kCos, f64_from_library("cos", 22))},
  };
}

}  // namespace headrace::codegen
