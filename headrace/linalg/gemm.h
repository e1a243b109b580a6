// A matmul, in blocks that fit the caches.
#pragma once

#include "headrace/linalg/tiles.h"

namespace headrace::linalg {

/// A block of b is packed and stays in the second-level cache. Each band of a's rows passes over it
/// from the first level, while the next band and the next block are on their way.
template <class Isa>
class Multiplication {
  using V = Vectors<Isa>;
  static constexpr int64_t kBlockFloats = 32768;
  static constexpr int64_t kDepth = 256;

  // An a that lies by columns is turned: a band is whole cache lines of them, copied into strips.
  static constexpr int64_t kTurnedDepth = 128;
  static constexpr int64_t kTurnedBand = 48;
  static constexpr int64_t kStripFloats = (8 * kTurnedDepth) + kLineFloats;  // no power of two
  static constexpr int64_t kBlockSpace = kBlockFloats + (kTurnedBand / kTileRows * kStripFloats);

  // Of a transposed product, the part that is computed before it is turned back.
  static constexpr int64_t kMostTransposedRows = 128;
  static constexpr int64_t kTransposedColumns = 528;

 public:
  static void multiply(const Gemm& product) {
    if (pays_to_transpose(product)) {
      multiply_transposed(product);
    } else {
      multiply_blocks(product, scratch(kBlockSpace));
    }
  }

  static void sum_rows(Input terms, int64_t rows, int64_t columns, float* sums, bool accumulates) {
    constexpr int64_t kAtOnce = 16;  // summed on their own first, which keeps the error small
    for (int64_t row = 0; row < rows; row += kAtOnce) {
      const int64_t count = V::least(kAtOnce, rows - row);
      const bool adds = accumulates || row > 0;
      int64_t column = 0;
      for (; column + V::kLanes <= columns; column += V::kLanes)
        sum_down<typename V::Floats>(terms.from(row, column), count, sums + column, adds);
      for (; column < columns; ++column)
        sum_down<float>(terms.from(row, column), count, sums + column, adds);
    }
  }

 private:
  // Asks the cache for a matrix, line by line, over a number of calls and without a branch.
  class Fetch {
   public:
    Fetch(Input matrix, int64_t rows, int64_t columns, int64_t calls) : start_(matrix.data) {
      const bool by_rows = matrix.column_stride == 1;
      stride_ = by_rows ? matrix.row_stride : matrix.column_stride;
      lines_ = V::parts(by_rows ? columns : rows, kLineFloats);
      if (lines_ == 0 || calls == 0) return;
      pace_ = V::least((by_rows ? rows : columns) * kOne / calls, kOne / lines_);
    }

    [[gnu::always_inline]] void advance() {
      const uint64_t line = place_ % kOne * lines_ / kOne;
      __builtin_prefetch(start_ + (place_ / kOne * stride_) + (line * kLineFloats));
      place_ += pace_;
    }

   private:
    // `place_` and `pace_` count the matrix's contiguous runs, in fixed point.
    static constexpr int64_t kOne = 0x1'0000'0000;

    const float* start_;
    int64_t stride_ = 0;
    int64_t lines_ = 0;  // in a run
    int64_t pace_ = 0;
    uint64_t place_ = 0;
  };

  static bool is_turned(const Gemm& product) { return product.a.column_stride != 1; }

  // The size of the fewest equal parts that are at most `most`.
  static int64_t part_of(int64_t size, int64_t most, int64_t unit) {
    return V::round_up(V::parts(size, V::parts(size, most)), unit);
  }

  static int64_t stretches_in(int64_t rows, const Gemm& block) {
    return V::parts(rows, kTileRows) * V::parts(block.columns, V::kColumns) *
           (block.depth / kStretch);
  }

  // A few rows against a linear layer's weight: then the rows are packed, and the weight is not.
  static bool pays_to_transpose(const Gemm& product) {
    return !is_turned(product) && product.b.column_stride != 1 && !product.accumulates &&
           product.rows % V::kColumns == 0 && product.rows <= kMostTransposedRows &&
           4 * product.rows <= V::least(product.depth, product.columns);
  }

  static void multiply_transposed(const Gemm& product) {
    float* space = scratch(kBlockSpace + (kTransposedColumns * product.rows));
    const Output part{space + kBlockSpace, product.rows};
    const int64_t width = part_of(product.columns, kTransposedColumns, kTileRows);
    for (int64_t first = 0; first < product.columns; first += width) {
      const int64_t columns = V::least(width, product.columns - first);
      multiply_blocks({columns, product.rows, product.depth, product.b.from(0, first).transposed(),
                       product.a.transposed(), part},
                      space);
      Panels<Isa>::copy_turned({part.data, 1, part.row_stride}, product.rows, columns,
                               product.c.from(0, first));
    }
  }

  static void multiply_blocks(const Gemm& product, float* panels) {
    const int64_t depth = part_of(product.depth, is_turned(product) ? kTurnedDepth : kDepth, 4);
    const int64_t width =
        part_of(product.columns, kBlockFloats / depth / V::kColumns * V::kColumns, V::kColumns);
    const auto block_at = [&](int64_t k, int64_t column) -> Gemm {
      if (column >= product.columns) return {.b = product.b};
      return {.rows = product.rows,
              .columns = V::least(width, product.columns - column),
              .depth = V::least(depth, product.depth - k),
              .a = product.a.from(0, k),
              .b = product.b.from(k, column),
              .c = product.c.from(0, column),
              .accumulates = product.accumulates || k > 0};
    };
    for (int64_t column = 0; column < product.columns; column += width) {
      for (int64_t k = 0; k < product.depth; k += depth) {
        const bool is_last = k + depth >= product.depth;
        run_block(block_at(k, column),
                  is_last ? block_at(0, column + width) : block_at(k + depth, column), panels);
      }
    }
  }

  static void run_block(const Gemm& block, const Gemm& next, float* panels) {
    Panels<Isa>::pack(block.b, block.depth, block.columns, panels);
    Fetch next_block(next.b, next.depth, next.columns, stretches_in(block.rows, block));
    float* strips = panels + kBlockFloats;
    const int64_t height = is_turned(block) ? kTurnedBand : kTileRows;
    for (int64_t first = 0; first < block.rows; first += height) {
      const int64_t rows = V::least(height, block.rows - first);
      const int64_t later = V::least(height, block.rows - first - rows);
      Fetch next_band(block.a.from(later > 0 ? first + rows : 0, 0), later, block.depth,
                      stretches_in(rows, block));
      const Input band = block.a.from(first, 0);
      if (is_turned(block)) turn(band, rows, block.rows - first, block.depth, strips);
      for (int64_t row = 0; row < rows; row += kTileRows) {
        const Input turned{strips + (row / kTileRows * kStripFloats), 1, 8};
        Tiles<Isa>::run({.rows = V::least(kTileRows, rows - row),
                         .columns = block.columns,
                         .depth = block.depth,
                         .a = is_turned(block) ? turned : band,
                         .panels = panels,
                         .panel_depth = block.depth,
                         .c = block.c.from(first + row, 0),
                         .accumulates = block.accumulates},
                        next_block, next_band);
      }
    }
  }

  // Copies eight rows for each tile's six, as far as that many are `readable`.
  static void turn(Input a, int64_t rows, int64_t readable, int64_t depth, float* strips) {
    constexpr int64_t kAhead = 16;
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t row = 0; row < rows && k + kAhead < depth; row += kLineFloats)
        __builtin_prefetch(a.from(row, k + kAhead).data);
      const float* from = a.from(0, k).data;
      float* to = strips + (k * 8);
      int64_t row = 0;
      for (; row < rows && row + 8 <= readable; row += kTileRows, to += kStripFloats)
        V::store(to, V::template load<Eight>(from + row));
      for (; row < rows; row += kTileRows, to += kStripFloats) {
        for (int64_t i = 0; i < V::least(kTileRows, rows - row); ++i) to[i] = from[row + i];
      }
    }
  }

  template <class Vector>
  static void sum_down(Input terms, int64_t rows, float* to, bool adds) {
    Vector sum{};
    for (int64_t row = 0; row < rows; ++row)
      sum += V::template load<Vector>(terms.from(row, 0).data);
    V::store(to, adds ? sum + V::template load<Vector>(to) : sum);
  }
};

}  // namespace headrace::linalg
