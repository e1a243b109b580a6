// Vector types, memory access and conversions for generated C++, and the choice of pieces.
#include "headrace/codegen/cpp_prelude.h"

#include <algorithm>
#include <cctype>
#include <iterator>
#include <ranges>

#include "headrace/codegen/cpp_math.h"

namespace headrace::codegen {
namespace {

// Every value has as many lanes as a register has floats, so types mix freely. An f64 is a pair of
// registers and not one wide vector, because GCC compares those one lane at a time.
constexpr std::string_view kVectorTypes = R"(#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#define VECTOR_OF(T, count) T __attribute__((vector_size(sizeof(T) * (count))))
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#define LIKELY(condition) __builtin_expect(condition, 1)
#define EXPORT extern "C" __attribute__((visibility("default")))
#if defined(__linux__) && __has_include(<features.h>)
#include <features.h>
#endif

namespace headrace_kernels {

typedef __INT64_TYPE__ i64;
typedef unsigned char byte;
constexpr int lanes = VECTOR_BYTES / 4;
typedef VECTOR_OF(float, lanes) f32;
typedef VECTOR_OF(int, lanes) i32;
typedef VECTOR_OF(unsigned, lanes) u32;
typedef i32 boolean;  // a lane is all ones or all zeros
typedef VECTOR_OF(double, lanes / 2) f64_half;
typedef VECTOR_OF(i64, lanes / 2) boolean_half;
struct f64 { f64_half low, high; };
struct wide_boolean { boolean_half low, high; };
)";

constexpr std::string_view kSplat = R"(
INLINE f32 splat(float x) { return x - f32{}; }  // adding zero would lose the sign of -0
INLINE f64 splat(double x) { return {x - f64_half{}, x - f64_half{}}; }
INLINE boolean splat(byte x) { return boolean{} - (x != 0); }
)";

constexpr std::string_view kWiden = R"(
INLINE wide_boolean widen(boolean x) {
  typedef VECTOR_OF(i64, lanes) Wide;
  const Wide wide = __builtin_convertvector(x, Wide);
  wide_boolean halves;
  __builtin_memcpy(&halves, &wide, sizeof wide);
  return halves;
}
)";

constexpr std::string_view kNarrow = R"(
template <class Half> INLINE boolean narrow(Half low, Half high) {
  const Half halves[] = {low, high};
  VECTOR_OF(i64, lanes) wide;
  __builtin_memcpy(&wide, halves, sizeof wide);
  return __builtin_convertvector(wide, boolean);
}
)";

constexpr std::string_view kToF32 = R"(
INLINE f32 to_f32(double x) { return splat((float)x); }
INLINE f32 to_f32(f32 x) { return x; }
INLINE f32 to_f32(boolean x) { return (f32)(x & (i32)splat(1.0f)); }
INLINE f32 to_f32(f64 x) {
  VECTOR_OF(double, lanes) wide;
  __builtin_memcpy(&wide, &x, sizeof wide);
  return __builtin_convertvector(wide, f32);
}
)";

constexpr std::string_view kToF64 = R"(
INLINE f64 to_f64(double x) { return splat(x); }
INLINE f64 to_f64(f64 x) { return x; }
INLINE f64 to_f64(f32 x) {
  typedef VECTOR_OF(double, lanes) Wide;
  const Wide wide = __builtin_convertvector(x, Wide);
  f64 halves;
  __builtin_memcpy(&halves, &wide, sizeof wide);
  return halves;
}
INLINE f64 to_f64(boolean x) { return to_f64(to_f32(x)); }
)";

constexpr std::string_view kToBoolean = R"(
INLINE boolean to_boolean(double x) { return splat((byte)(x != 0)); }
INLINE boolean to_boolean(boolean x) { return x; }
INLINE boolean to_boolean(f32 x) { return x != 0; }
INLINE boolean to_boolean(f64 x) { return narrow(x.low != 0, x.high != 0); }
)";

// Booleans change width in two steps: GCC would take a single one lane by lane.
constexpr std::string_view kLoad = R"(
template <class V> INLINE V read(const void* p) {
  V x;
  __builtin_memcpy(&x, p, sizeof x);
  return x;
}
INLINE f32 load(const float* p) { return read<f32>(p); }
INLINE f64 load(const double* p) { return {read<f64_half>(p), read<f64_half>(p + lanes / 2)}; }
INLINE boolean load(const byte* p) {
  typedef VECTOR_OF(byte, lanes) Bytes;
  typedef VECTOR_OF(unsigned short, lanes) Shorts;
  return __builtin_convertvector(__builtin_convertvector(read<Bytes>(p), Shorts), i32) > 0;
}
)";

constexpr std::string_view kStore = R"(
template <class V> INLINE void write(void* p, V x) { __builtin_memcpy(p, &x, sizeof x); }
INLINE void store(float* p, f32 x) { write(p, x); }
INLINE void store(double* p, f64 x) { write(p, x.low), write(p + lanes / 2, x.high); }
INLINE void store(byte* p, boolean x) {
  typedef VECTOR_OF(byte, lanes) Bytes;
  typedef VECTOR_OF(unsigned short, lanes) Shorts;
  write(p, __builtin_convertvector(__builtin_convertvector(x & 1, Shorts), Bytes));
}
)";

// Spare lanes, here and in a tail, repeat an element, so they take no slow path that the data does
// not.
constexpr std::string_view kGather = R"(
template <class V, class T> INLINE V read_lanes(const T* p, i64 stride, i64 count, int first) {
  constexpr int size = sizeof(V) / sizeof(V{}[0]);
  V x{};
#pragma GCC unroll 16
  for (int i = 0; i < size; ++i) x[i] = p[(first + i < count ? first + i : count - 1) * stride];
  return x;
}
INLINE f32 gather(const float* p, i64 stride, i64 count = lanes) {
  return read_lanes<f32>(p, stride, count, 0);
}
INLINE f64 gather(const double* p, i64 stride, i64 count = lanes) {
  return {read_lanes<f64_half>(p, stride, count, 0),
          read_lanes<f64_half>(p, stride, count, lanes / 2)};
}
INLINE boolean gather(const byte* p, i64 stride, i64 count = lanes) {
  return read_lanes<i32>(p, stride, count, 0) > 0;
}
)";

constexpr std::string_view kGatherTail = R"(
template <class T> OUTLINE auto gather_tail(const T* p, i64 stride, i64 count) {
  return gather(p, stride, count);
}
)";

constexpr std::string_view kFirstLanes = R"(
#if VECTOR_BYTES == 64
INLINE unsigned short first_lanes(i64 count) { return (1 << count) - 1; }
#elif VECTOR_BYTES == 32
INLINE boolean first_lanes(i64 count) { return i32{0, 1, 2, 3, 4, 5, 6, 7} < (int)count; }
#endif
)";

constexpr std::string_view kLoadTail = R"(
template <class T> OUTLINE auto load_tail(const T* p, i64 count) { return gather(p, 1, count); }
#if VECTOR_BYTES == 64
INLINE f32 load_tail(const float* p, i64 count) {
  return __builtin_ia32_loadups512_mask(p, splat(*p), first_lanes(count));
}
#elif VECTOR_BYTES == 32
INLINE f32 load_tail(const float* p, i64 count) {
  const boolean mask = first_lanes(count);
  return mask ? __builtin_ia32_maskloadps256((const f32*)p, mask) : splat(*p);
}
#endif
)";

constexpr std::string_view kStoreTail = R"(
template <class T, class V> OUTLINE void store_tail(T* p, V x, i64 count) {
  T values[lanes];
  store(values, x);
#pragma GCC unroll 16
  for (int i = 0; i < lanes - 1; ++i) {
    if (i == count) return;
    p[i] = values[i];
  }
}
#if VECTOR_BYTES == 64
INLINE void store_tail(float* p, f32 x, i64 count) {
  __builtin_ia32_storeups512_mask(p, x, first_lanes(count));
}
#elif VECTOR_BYTES == 32
INLINE void store_tail(float* p, f32 x, i64 count) {
  __builtin_ia32_maskstoreps256((f32*)p, first_lanes(count), x);
}
#endif
)";

std::vector<PreludePiece> all_prelude_pieces() {
  std::vector<PreludePiece> pieces{
      {"splat", std::string(kSplat)},
      {"widen", std::string(kWiden)},
      {"narrow", std::string(kNarrow)},
      {"to_f32", std::string(kToF32)},
      {"to_f64", std::string(kToF64)},
      {"to_boolean", std::string(kToBoolean)},
      {"load", std::string(kLoad)},
      {"store", std::string(kStore)},
      {"gather", std::string(kGather)},
      {"gather_tail", std::string(kGatherTail)},
      {"first_lanes", std::string(kFirstLanes)},
      {"load_tail", std::string(kLoadTail)},
      {"store_tail", std::string(kStoreTail)},
  };
  std::ranges::move(cpp_math_pieces(), std::back_inserter(pieces));
  return pieces;
}

bool calls(std::string_view code, std::string_view function) {
  const std::string call = std::string(function) + '(';
  for (size_t at = code.find(call); at != std::string_view::npos; at = code.find(call, at + 1)) {
    const unsigned char before = at == 0 ? ' ' : code[at - 1];
    if (std::isalnum(before) == 0 && before != '_') return true;
  }
  return false;
}

}  // namespace

std::string cpp_prelude(std::string_view code) {
  static const std::vector<PreludePiece> pieces = all_prelude_pieces();
  std::string taken;
  for (const PreludePiece& piece : std::views::reverse(pieces)) {
    if (calls(code, piece.name) || calls(taken, piece.name)) taken.insert(0, piece.source);
  }
  return std::string(kVectorTypes) + taken;
}

}  // namespace headrace::codegen
