// Matmuls and attention in float32 on one core, for the sizes that micro-batches have.
// A BLAS spends a sixth of such a product copying both operands, and waits for weights that have
// left the cache. These copy one operand, and fetch the next block while they compute.
#pragma once

#include <cstddef>
#include <cstdint>

namespace headrace::linalg {

template <class Element>
struct Strided {
  Element* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  /// From that element on.
  [[nodiscard, gnu::always_inline]] Strided from(int64_t row, int64_t column) const {
    return {data + (row * row_stride) + (column * column_stride), row_stride, column_stride};
  }
  [[nodiscard, gnu::always_inline]] Strided transposed() const {
    return {data, column_stride, row_stride};
  }
};
using Input = Strided<const float>;
using Output = Strided<float>;

/// c = a b, or c += a b. No size is 0. Each input has a stride of 1, and so do the columns of c.
struct Gemm {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Input a;
  Input b;
  Output c;
  bool accumulates = false;
};

/// One head of softmax(scale q k') v. No size is 0, and all columns have a stride of 1.
struct Attention {
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t width = 0;
  float scale = 1;
  bool is_causal = false;  // query i sees the keys up to i
  Input query;
  Input key;
  Input value;
  Input mask;  // if it has data, it is added to the scaled scores
};

struct AttentionResults {
  Output output;
  Output log_sums;  // one column: the logarithm of each softmax's denominator
};

struct AttentionGradients {
  Input output;
  Input log_sums;
  Input cotangent;
  Output query;
  Output key;
  Output value;
};

struct Routines {
  void (*multiply)(const Gemm& product);
  /// `sums` = or += the sum of the rows of `terms`. Both have columns with a stride of 1.
  void (*sum_rows)(Input terms, int64_t rows, int64_t columns, float* sums, bool accumulates);
  void (*attend)(const Attention& head, const AttentionResults& results);
  void (*attend_backward)(const Attention& head, const AttentionGradients& gradients);
};

/// Null unless the processor has AVX2 and FMA.
const Routines* routines();

/// This thread's working memory, aligned to a cache line and valid until it asks again.
float* scratch(size_t floats);

}  // namespace headrace::linalg
