// Vector registers, for code that is compiled once for each instruction set.
//
// That code is in templates of an `Isa` which is local to its source file, and calls nothing inline
// from elsewhere. Otherwise the linker could pick one instruction set's copy for all callers.
#pragma once

#include <cstdint>
#include <numbers>

namespace headrace::linalg {

inline constexpr int64_t kLineFloats = 16;  // of the cache

using Four = float __attribute__((vector_size(16)));
using Eight = float __attribute__((vector_size(32)));

/// `Isa` has the types `Floats` and `Bits`, and `kVectors`, the width of a tile in them.
template <class Isa>
struct Vectors {
  using Floats = Isa::Floats;
  using Bits = Isa::Bits;
  static constexpr int64_t kLanes = sizeof(Floats) / sizeof(float);
  static constexpr int64_t kColumns = Isa::kVectors * kLanes;

  static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
  static int64_t parts(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
  static int64_t round_up(int64_t count, int64_t unit) { return parts(count, unit) * unit; }

  template <class Vector = Floats>
  static Vector load(const float* from) {
    Vector x;
    __builtin_memcpy(&x, from, sizeof x);
    return x;
  }

  template <class Vector>
  static void store(float* to, Vector x) {
    __builtin_memcpy(to, &x, sizeof x);
  }

  static Floats splat(float x) { return x - Floats{}; }

  /// `x` in the first `count` lanes, and `other` in the rest.
  static Floats first_lanes(Floats x, int64_t count, float other) {
    Floats lanes{};
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) lanes[i] = static_cast<float>(i);
    return lanes < static_cast<float>(count) ? x : splat(other);
  }

  static float sum(Floats x) {
    float total = 0;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) total += x[i];
    return total;
  }

  static float largest(Floats x) {
    float most = x[0];
#pragma GCC unroll 16
    for (int i = 1; i < kLanes; ++i) most = x[i] > most ? x[i] : most;
    return most;
  }

  static Floats polynomial(Floats x, float highest, auto... lower) {
    Floats value = splat(highest);
    ((value = (value * x) + lower), ...);
    return value;
  }

  /// Of an x up to 88. It keeps NaN, and gives 0 in place of a denormal.
  static Floats exp(Floats x) {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
    const Floats shifted = (x * std::numbers::log2e_v<float>)+kRounder;
    const Floats twos = shifted - kRounder;
    // NOLINTNEXTLINE(*-use-std-numbers): ln 2 in two parts, the first with exact multiples
    const Floats rest = x - (twos * 0x1.62e4p-1F) - (twos * 0x1.7f7d1cp-20F);
    const Floats series = polynomial(rest, 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6,
                                     0.5F, 1.0F, 1.0F);
    const Bits exponent = __builtin_bit_cast(Bits, shifted) + 127;
    return x < -87.0F ? Floats{} : series * __builtin_bit_cast(Floats, exponent << 23);
  }
};

}  // namespace headrace::linalg
