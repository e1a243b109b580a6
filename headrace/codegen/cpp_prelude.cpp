// Vector types and conversions for generated C++, and the choice of pieces.
#include "headrace/codegen/cpp_prelude.h"

#include <algorithm>
#include <cctype>
#include <iterator>
#include <ranges>

#include "headrace/base/text.h"
#include "headrace/codegen/cpp_math.h"
#include "headrace/codegen/cpp_memory.h"

namespace headrace::codegen {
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
