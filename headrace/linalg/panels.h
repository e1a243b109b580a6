// Copies operands into the order in which tiles read them.
#pragma once

#include "headrace/linalg/routines.h"
#include "headrace/linalg/vectors.h"

namespace headrace::linalg {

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

}  // namespace headrace::linalg
