// The tile of a matmul that stays in vector registers, and the order in which it reads its
// operands.
#pragma once

#include <cstdint>
#include <numbers>

#include "headrace/linalg/routines.h"

namespace headrace::linalg {

// Vector registers, for code that is compiled once for each instruction set.
//
// That code is in templates of an `Isa` which is local to its source file, and calls nothing inline
// from elsewhere. Otherwise the linker could pick one instruction set's copy for all callers.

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

// Copies operands into the order in which tiles read them.

/// A panel is `kColumns` of a matrix's columns, with the rows next to each other.
template <class Isa>
class Panels {
  using V = Vectors<Isa>;
  static constexpr int64_t kColumns = V::kColumns;

 public:
  static int64_t floats_for(int64_t depth, int64_t columns) {
    return depth * V::round_up(columns, kColumns);
  }

  /// Copies b into consecutive panels. Zeros fill the last.
  static void pack(Input b, int64_t depth, int64_t columns, float* panels) {
    const int64_t whole = columns / kColumns * kColumns;
    if (b.column_stride == 1) {
      pack_rows(b, depth, whole, panels);
    } else {
      pack_columns(b, depth, whole, panels);
    }
    if (whole < columns)
      pack_edge(b.from(0, whole), depth, columns - whole, panels + (whole * depth));
  }

  /// Copies a matrix that lies by columns into one that lies by rows, which come in fours.
  static void copy_turned(Input from, int64_t rows, int64_t columns, Output to) {
    for (int64_t row = 0; row < rows; row += 4) {
      int64_t column = 0;
      for (; column + 8 <= columns; column += 8)
        turn(from.from(row, column).data, from.column_stride, to.from(row, column));
      for (; column < columns; ++column) {
        for (int64_t i = row; i < row + 4; ++i)
          *to.from(i, column).data = *from.from(i, column).data;
      }
    }
  }

 private:
  // A few rows at a time, so that reads and writes both run along cache lines.
  static void pack_rows(Input b, int64_t depth, int64_t columns, float* panels) {
    constexpr int64_t kAtOnce = 4;
    for (int64_t first = 0; first < depth; first += kAtOnce) {
      const int64_t end = V::least(first + kAtOnce, depth);
      for (int64_t column = 0; column < columns; column += kColumns) {
        for (int64_t k = first; k < end; ++k) {
#pragma GCC unroll 4
          for (int64_t i = 0; i < kColumns; i += V::kLanes) {
            V::store(panels + (column * depth) + (k * kColumns) + i,
                     V::load(b.data + (k * b.row_stride) + column + i));
          }
        }
      }
    }
  }

  static void pack_columns(Input b, int64_t depth, int64_t columns, float* panels) {
    for (int64_t column = 0; column < columns; column += 8) {
      const float* from = b.from(0, column).data;
      float* to = panels + (column / kColumns * kColumns * depth) + (column % kColumns);
      int64_t k = 0;
      for (; k + 4 <= depth; k += 4)
        turn(from + k, b.column_stride, {to + (k * kColumns), kColumns});
      for (; k < depth; ++k) {
        for (int64_t i = 0; i < 8; ++i) to[(k * kColumns) + i] = from[(i * b.column_stride) + k];
      }
    }
  }

  // Four elements of each of eight columns become eight of each of four rows.
  [[gnu::always_inline]] static void turn(const float* from, int64_t stride, Output to) {
    const auto pair = [&](int64_t i) -> Eight {
      return __builtin_shufflevector(V::template load<Four>(from + (i * stride)),
                                     V::template load<Four>(from + ((i + 4) * stride)), 0, 1, 2, 3,
                                     4, 5, 6, 7);
    };
    const auto front = [](Eight x, Eight y) -> Eight {
      return __builtin_shufflevector(x, y, 0, 8, 1, 9, 4, 12, 5, 13);
    };
    const auto back = [](Eight x, Eight y) -> Eight {
      return __builtin_shufflevector(x, y, 2, 10, 3, 11, 6, 14, 7, 15);
    };
    const Eight even_front = front(pair(0), pair(2));
    const Eight even_back = back(pair(0), pair(2));
    const Eight odd_front = front(pair(1), pair(3));
    const Eight odd_back = back(pair(1), pair(3));
    V::store(to.data, front(even_front, odd_front));
    V::store(to.from(1, 0).data, back(even_front, odd_front));
    V::store(to.from(2, 0).data, front(even_back, odd_back));
    V::store(to.from(3, 0).data, back(even_back, odd_back));
  }

  static void pack_edge(Input b, int64_t depth, int64_t columns, float* panel) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t i = 0; i < kColumns; ++i)
        panel[(k * kColumns) + i] = i < columns ? *b.from(k, i).data : 0;
    }
  }
};

// The tile of a product that stays in registers.

inline constexpr int64_t kTileRows = 6;
/// The terms that a tile adds between two prefetches.
inline constexpr int64_t kStretch = 8;

/// Up to `kTileRows` rows of a product whose b is in panels.
struct Strip {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Input a;
  const float* panels = nullptr;
  int64_t panel_depth = 0;  // as packed, which may be more than is used
  Output c;
  bool accumulates = false;
};

/// A tile broadcasts elements of a and loads vectors of b. The multipliers idle during whatever
/// comes between two tiles, so one function runs a whole strip, and prefetches as it goes.
template <class Isa>
class Tiles {
  using V = Vectors<Isa>;
  using Floats = V::Floats;

 public:
  /// Advances each of `fetches` once in every stretch.
  template <int64_t Rows = kTileRows>
  static void run(const Strip& strip, auto&... fetches) {
    if constexpr (Rows > 1) {
      if (strip.rows < Rows) return run<Rows - 1>(strip, fetches...);
    }
    if (strip.a.column_stride == 1) {
      run_tiles<Rows>(strip, strip.a.row_stride, Unit(), fetches...);
    } else {
      run_tiles<Rows>(strip, Unit(), strip.a.column_stride, fetches...);
    }
  }

 private:
  struct Unit {
    constexpr operator int64_t() const { return 1; }  // NOLINT(*-explicit-constructor)
  };

  template <int64_t Rows>
  struct Sums {
    Floats vectors[Rows * Isa::kVectors];  // NOLINT(*-avoid-c-arrays): see above

    [[gnu::always_inline]] void add_term(const float* a, int64_t a_row, const float* b) {
#pragma GCC unroll 24
      for (int64_t i = 0; i < Rows * Isa::kVectors; ++i)
        vectors[i] += a[i / Isa::kVectors * a_row] * V::load(b + (i % Isa::kVectors * V::kLanes));
    }

    [[gnu::always_inline]] void add(Output c) {
#pragma GCC unroll 24
      for (int64_t i = 0; i < Rows * Isa::kVectors; ++i) vectors[i] += V::load(place(c, i));
    }

    [[gnu::always_inline]] void store(Output c) const {
#pragma GCC unroll 24
      for (int64_t i = 0; i < Rows * Isa::kVectors; ++i) V::store(place(c, i), vectors[i]);
    }

    [[gnu::always_inline]] static void prefetch(Output c) {
#pragma GCC unroll 24
      for (int64_t i = 0; i < Rows * Isa::kVectors; i += kLineFloats / V::kLanes)
        __builtin_prefetch(place(c, i), 1);
    }

    [[gnu::always_inline]] static float* place(Output c, int64_t i) {
      return c.data + (i / Isa::kVectors * c.row_stride) + (i % Isa::kVectors * V::kLanes);
    }
  };

  template <int64_t Rows>
  [[gnu::noinline]] static void run_tiles(const Strip strip, auto a_row, auto a_column,
                                          auto& __restrict... fetches) {
    for (int64_t column = 0; column < strip.columns; column += V::kColumns) {
      const float* a = strip.a.data;
      const float* b = strip.panels + (column * strip.panel_depth);
      const Output c = strip.c.from(0, column);
      Sums<Rows> sums{};
      Sums<Rows>::prefetch(c);
      for (int64_t left = strip.depth / kStretch; left > 0; --left) {
        (fetches.advance(), ...);
#pragma GCC unroll 8
        for (int64_t k = 0; k < kStretch; ++k, a += a_column, b += V::kColumns)
          sums.add_term(a, a_row, b);
      }
      for (int64_t k = 0; k < strip.depth % kStretch; ++k, a += a_column, b += V::kColumns)
        sums.add_term(a, a_row, b);
      float edge[Rows * V::kColumns];  // NOLINT(*-avoid-c-arrays)
      const bool is_whole = column + V::kColumns <= strip.columns;
      if (is_whole && strip.accumulates) sums.add(c);
      sums.store(is_whole ? c : Output{edge, V::kColumns});
      if (!is_whole) unpack_edge(edge, Rows, strip.columns - column, c, strip.accumulates);
    }
  }

  [[gnu::noinline]] static void unpack_edge(const float* tile, int64_t rows, int64_t columns,
                                            Output c, bool accumulates) {
    for (int64_t row = 0; row < rows; ++row) {
      float* to = c.from(row, 0).data;
      for (int64_t i = 0; i < columns; ++i)
        to[i] = tile[(row * V::kColumns) + i] + (accumulates ? to[i] : 0);
    }
  }
};

}  // namespace headrace::linalg
