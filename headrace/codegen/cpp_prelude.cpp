// Vector types and conversions for generated C++, and the choice of pieces.
#include "headrace/codegen/cpp_prelude.h"

#include <algorithm>
#include <cctype>
#include <iterator>
#include <ranges>
#include <string>
#include <string_view>

#include "headrace/base/text.h"
#include "headrace/codegen/cpp_math.h"

namespace headrace::codegen {

// Moves vectors between registers and memory: whole, in part, strided, or one element at a time.

namespace {

// One template, so that a type costs nothing to compile unless it is used. Bytes change width in
// two steps: GCC would take a single one lane by lane.
constexpr std::string_view kLoad = R"(
template <class T> INLINE auto load(const T* p) {
  if constexpr (__is_same(T, float)) return read<f32>(p);
  else if constexpr (__is_same(T, int)) return read<i32>(p);
  else if constexpr (__is_same(T, double)) return f64{read<f64_half>(p), read<f64_half>(p + lanes / 2)};
  else if constexpr (__is_same(T, int64)) return i64{read<i64_half>(p), read<i64_half>(p + lanes / 2)};
  else if constexpr (__is_same(T, f16_bits)) return halves(read<Shorts>(p));
  else if constexpr (__is_same(T, bf16_bits)) return (f32)(convert<i32>(read<Shorts>(p)) << 16);
  else if constexpr (__is_same(T, short)) return convert<i32>(read<Shorts>(p)) << 16 >> 16;
  else {
    const i32 x = convert<i32>(convert<Shorts>(read<Bytes>(p)));
    if constexpr (__is_same(T, bool_bits)) return (boolean)(x > 0);
    else return __is_same(T, byte) ? x : x << 24 >> 24;
  }
}
)";

constexpr std::string_view kStore = R"(
template <class T, class V> INLINE void store(T* p, V x) {
  if constexpr (sizeof(T) == 8) write(p, x.low), write(p + lanes / 2, x.high);
  else if constexpr (sizeof(T) == 4) write(p, x);
  else if constexpr (__is_same(T, f16_bits)) write(p, halves(x));
  else if constexpr (__is_same(T, bf16_bits)) write(p, convert<Shorts>((u32)x >> 16));
  else if constexpr (sizeof(T) == 2) write(p, convert<Shorts>(x));
  else write(p, convert<Bytes>(convert<Shorts>(x & (__is_same(T, bool_bits) ? 1 : 255))));
}
)";

constexpr std::string_view kPlus = R"(
INLINE f32 plus(f32 a, f32 b) { return a + b; }
INLINE f64 plus(f64 a, f64 b) { return {a.low + b.low, a.high + b.high}; }
)";

// Spare lanes, here and in a tail, repeat an element, so they take no slow path that the data does
// not.
constexpr std::string_view kLoadStrided = R"(
template <int> struct Bits;
template <> struct Bits<1> { typedef byte Lane; typedef Bytes Vector; };
template <> struct Bits<2> { typedef unsigned short Lane; typedef Shorts Vector; };
template <> struct Bits<4> { typedef float Lane; typedef f32 Vector; };
template <> struct Bits<8> { typedef double Lane; typedef f64_half Vector; };
template <class T> INLINE auto load_strided(const T* p, int64 stride, int64 count = lanes) {
  typedef Bits<sizeof(T)> B;
  constexpr int each = sizeof(T) == 8 ? lanes / 2 : lanes;
  typename B::Vector parts[lanes / each]{};
#pragma GCC unroll 16
  for (int i = 0; i < lanes; ++i) {
    parts[i / each][i % each] = read<typename B::Lane>(p + (i < count ? i : count - 1) * stride);
  }
  return load((const T*)parts);
}
)";

constexpr std::string_view kLoadOne = R"(
template <class T> INLINE auto load_one(const T* p) { return load_strided(p, 0); }
INLINE f32 load_one(const float* p) { return splat(*p); }
)";

constexpr std::string_view kStoreStrided = R"(
template <class T, class V> INLINE void store_strided(T* p, int64 stride, V x, int64 count = lanes) {
  T values[lanes];
  store(values, x);
#pragma GCC unroll 16
  for (int i = 0; i < lanes; ++i) {
    if (i == count) return;
    p[i * stride] = values[i];
  }
}
)";

constexpr std::string_view kStoreOne = R"(
template <class T, class V> INLINE void store_one(T* p, V x) {
  T values[lanes];
  store(values, x);
  *p = values[0];
}
)";

constexpr std::string_view kLoadStridedTail = R"(
template <class T> OUTLINE auto load_strided_tail(const T* p, int64 stride, int64 count) {
  return load_strided(p, stride, count);
}
)";

constexpr std::string_view kStoreStridedTail = R"(
template <class T, class V> OUTLINE void store_strided_tail(T* p, int64 stride, V x, int64 count) {
  store_strided(p, stride, x, count);
}
)";

constexpr std::string_view kFirstLanes = R"(
INLINE boolean first_lanes(int64 count) {
  static constexpr int numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<i32>(numbers) < (int)count;
}
)";

constexpr std::string_view kLoadTail = R"(
template <class T> INLINE auto load_tail(const T* p, int64 count) { return load_strided_tail(p, 1, count); }
#if VECTOR_BYTES == 64
INLINE f32 load_tail(const float* p, int64 count) {
  return __builtin_ia32_loadups512_mask(p, splat(*p), (1 << count) - 1);
}
#elif VECTOR_BYTES == 32
INLINE f32 load_tail(const float* p, int64 count) {
  const boolean mask = first_lanes(count);
  return mask ? __builtin_ia32_maskloadps256((const f32*)p, mask) : splat(*p);
}
#endif
)";

constexpr std::string_view kStoreTail = R"(
template <class T, class V> INLINE void store_tail(T* p, V x, int64 count) { store_strided_tail(p, 1, x, count); }
#if VECTOR_BYTES == 64
INLINE void store_tail(float* p, f32 x, int64 count) {
  __builtin_ia32_storeups512_mask(p, x, (1 << count) - 1);
}
#elif VECTOR_BYTES == 32
INLINE void store_tail(float* p, f32 x, int64 count) {
  __builtin_ia32_maskstoreps256((f32*)p, first_lanes(count), x);
}
#endif
)";

}  // namespace

std::vector<PreludePiece> cpp_memory_pieces() {
  return {
      {"load", std::string(kLoad)},
      {"store", std::string(kStore)},
      {"plus", std::string(kPlus)},
      {"load_strided", std::string(kLoadStrided)},
      {"load_one", std::string(kLoadOne)},
      {"store_strided", std::string(kStoreStrided)},
      {"store_one", std::string(kStoreOne)},
      {"load_strided_tail", std::string(kLoadStridedTail)},
      {"store_strided_tail", std::string(kStoreStridedTail)},
      {"first_lanes", std::string(kFirstLanes)},
      {"load_tail", std::string(kLoadTail)},
      {"store_tail", std::string(kStoreTail)},
  };
}

namespace {

// Every value has as many lanes as a register has floats, so types mix freely. An f64 or i64 is a
// pair of registers and not one wide vector, because GCC compares those one lane at a time. A
// narrow type is held widened.
constexpr std::string_view kVectorTypes = R"(#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#define VECTOR_OF(T, count) T __attribute__((vector_size(sizeof(T) * (count))))
#define METHOD inline __attribute__((always_inline))
#define INLINE static METHOD
#define OUTLINE static __attribute__((noinline))
#define LIKELY(condition) __builtin_expect(condition, 1)
#define EXPORT extern "C" __attribute__((visibility("default")))
#if defined(__linux__) && __has_include(<features.h>)
#include <features.h>
#endif

namespace headrace_kernels {

typedef __INT64_TYPE__ int64;
typedef unsigned char byte;
enum bool_bits : byte {};
enum bf16_bits : unsigned short {};
enum f16_bits : unsigned short {};
constexpr int lanes = VECTOR_BYTES / 4;
typedef VECTOR_OF(float, lanes) f32;
typedef VECTOR_OF(int, lanes) i32;
typedef VECTOR_OF(unsigned, lanes) u32;
typedef VECTOR_OF(unsigned short, lanes) Shorts;
typedef VECTOR_OF(byte, lanes) Bytes;
typedef VECTOR_OF(double, lanes / 2) f64_half;
typedef VECTOR_OF(int64, lanes / 2) i64_half;
struct f64 { f64_half low, high; };
struct i64 { i64_half low, high; };
typedef i32 boolean;  // a lane is all ones or all zeros
typedef f32 bf16, f16;
typedef i32 i8, u8, i16;

template <class V> INLINE V read(const void* p) {
  V x;
  __builtin_memcpy(&x, p, sizeof x);
  return x;
}
template <class V> INLINE void write(void* p, V x) { __builtin_memcpy(p, &x, sizeof x); }
)";

constexpr std::string_view kSplat = R"(
INLINE f32 splat(float x) { return x - f32{}; }  // adding zero would lose the sign of -0
INLINE f64 splat(double x) { return {x - f64_half{}, x - f64_half{}}; }
)";

constexpr std::string_view kConvert = R"(
template <class V> struct Whole { typedef V Vector; };
template <> struct Whole<f64> { typedef VECTOR_OF(double, lanes) Vector; };
template <> struct Whole<i64> { typedef VECTOR_OF(int64, lanes) Vector; };
template <class To, class From> INLINE To convert(From x) {
  if constexpr (sizeof(To) <= sizeof(f32) && sizeof x <= sizeof(f32)) {
    return __builtin_convertvector(x, To);
  } else {
    typename Whole<From>::Vector from;
    __builtin_memcpy(&from, &x, sizeof x);
    const auto to = __builtin_convertvector(from, typename Whole<To>::Vector);
    return read<To>(&to);
  }
}
)";

constexpr std::string_view kNarrow = R"(
template <class Half> INLINE boolean narrow(Half low, Half high) {
  return convert<boolean>(i64{(i64_half)low, (i64_half)high});
}
)";

constexpr std::string_view kToBoolean = R"(
template <class V> INLINE boolean to_boolean(V x) {
  if constexpr (sizeof x == sizeof(f32)) return x != 0;
  else return narrow(x.low != 0, x.high != 0);
}
)";

// Rounds to nearest, ties to even. The addition could carry a NaN into the sign.
constexpr std::string_view kToBf16 = R"(
template <class V> INLINE bf16 to_bf16(V value) {
  const f32 x = convert<f32>(value);
  const u32 rounded = ((u32)x + 0x7fff + (((u32)x >> 16) & 1)) & 0xffff0000;
  return (f32)(x == x ? rounded : u32{} + 0x7fc00000);
}
)";

// Without the instructions: the exponents' biases differ by 112, and adding 0.5 lines a denormal
// half up with the last bits of a float.
constexpr std::string_view kHalves = R"(
#if defined(__F16C__) && VECTOR_BYTES > 16
INLINE f32 halves(Shorts x) { f32 y; asm("vcvtph2ps %1, %0" : "=x"(y) : "x"(x)); return y; }
INLINE Shorts halves(f32 x) { Shorts y; asm("vcvtps2ph $0, %1, %0" : "=x"(y) : "x"(x)); return y; }
#else
INLINE f32 halves(Shorts x) {
  const i32 bits = convert<i32>(x), size = bits & 0x7fff;
  const i32 small = (i32)(convert<f32>(size) * 0x1p-24f), normal = (size << 13) + (112 << 23);
  return (f32)((size < 0x400 ? small : size < 0x7c00 ? normal : normal | 0x7f800000) | (bits >> 15 << 31));
}
INLINE Shorts halves(f32 x) {
  const i32 size = (i32)x & __INT32_MAX__;
  const i32 small = (i32)((f32)size + 0.5f) - (126 << 23);
  const i32 normal = (size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  const i32 large = 0x7c00 | ((x != x) & 0x200);
  const i32 sign = ((i32)x >> 16) & 0x8000;
  return convert<Shorts>((size < (113 << 23) ? small : size < (143 << 23) ? normal : large) | sign);
}
#endif
)";

PreludePiece conversion(std::string_view name, std::string_view expression) {
  return {name,
          concat("template <class V> INLINE auto ", name, "(V x) { return ", expression, "; }\n")};
}

std::vector<PreludePiece> all_prelude_pieces() {
  std::vector<PreludePiece> pieces{
      {"splat", std::string(kSplat)},
      {"convert", std::string(kConvert)},
      {"narrow", std::string(kNarrow)},
      {"halves", std::string(kHalves)},
      {"to_boolean", std::string(kToBoolean)},
      {"to_bf16", std::string(kToBf16)},
      conversion("to_f16", "halves(halves(convert<f32>(x)))"),
      conversion("to_f32", "convert<f32>(x)"),
      conversion("to_f64", "convert<f64>(x)"),
      conversion("to_i32", "convert<i32>(x)"),
      conversion("to_i64", "convert<i64>(x)"),
      conversion("to_i16", "convert<i32>(x) << 16 >> 16"),
      conversion("to_i8", "convert<i32>(x) << 24 >> 24"),
      conversion("to_u8", "convert<i32>(x) & 255"),
  };
  std::ranges::move(cpp_memory_pieces(), std::back_inserter(pieces));
  std::ranges::move(cpp_math_pieces(), std::back_inserter(pieces));
  return pieces;
}

bool is_in_name(unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; }

bool calls(std::string_view code, std::string_view name) {
  for (size_t at = code.find(name); at != std::string_view::npos; at = code.find(name, at + 1)) {
    const std::string_view after = code.substr(at + name.size());
    if ((at == 0 || !is_in_name(code[at - 1])) &&
        (after.starts_with('(') || after.starts_with('<'))) {
      return true;
    }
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
