// The tile of a product that stays in registers.
#pragma once

#include "headrace/linalg/routines.h"
#include "headrace/linalg/vectors.h"

namespace headrace::linalg {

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
    Floats vectors[Rows * Isa::kVectors];  // NOLINT(*-avoid-c-arrays): see vectors.h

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
