// Moves vectors between registers and memory: whole, in part, strided, or one element at a time.
#include "headrace/codegen/cpp_memory.h"

#include <string>
#include <string_view>

namespace headrace::codegen {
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

}  // namespace headrace::codegen
