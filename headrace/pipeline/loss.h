// The loss of a step, and how the losses of micro-batches that are batches of their own add up.
#pragma once

#include <optional>
#include <vector>

#include "headrace/graph/capture.h"
#include "headrace/pipeline/settings.h"

namespace headrace::pipeline {

struct Loss {
  at::Tensor value;
  /// What the gradients must still be multiplied by, if the counts were not known beforehand.
  double correction = 1;
  graph::Tensors each;  // of this replica's micro-batches, if they are batches of their own
};

/// One such micro-batch's.
struct LossShare {
  int64_t rows = 0;
  std::optional<double> count;  // if the value is the sum of a (sum, count)
  at::Tensor value;

  /// What it is a mean over.
  [[nodiscard]] double size() const { return count.value_or(static_cast<double>(rows)); }
  /// Its factor in the batch's loss, before a mean is divided by the total size. Throws
  /// `ArgumentError` for a count beside a sum.
  [[nodiscard]] double weight(Reduction reduction) const;
};

double total_size(const std::vector<LossShare>& shares);

/// Each share's cotangent was its weight over `divisor`.
Loss combine(const std::vector<LossShare>& shares, Reduction reduction, double divisor);

/// Turns a (sum, count) into their quotient.
graph::Tensors divide_by_count(graph::Tensors loss);

at::Tensor filled(const graph::TensorType& type, double value);

}  // namespace headrace::pipeline
