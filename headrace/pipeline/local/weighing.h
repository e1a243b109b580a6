// Weighs the losses of local stages as they come, before their total count is known.
#pragma once

#include <optional>

#include "headrace/pipeline/local/reductions.h"

namespace headrace::pipeline {

/// For an average, a loss that is a mean counts by its targets or its rows, and a sum counts once.
class Weighing {
 public:
  explicit Weighing(bool averages) : averages_(averages) {}

  /// All ones, as long as the micro-batches count alike.
  at::Tensor cotangent(const at::Tensor& loss, int64_t rows, const Reduced& reduced);

  /// What the gradients must still be multiplied by.
  [[nodiscard]] double factor() const { return total_ > 0 ? unit_.value_or(1) / total_ : 1; }

 private:
  bool averages_;
  bool are_sums_ = false;
  std::optional<double> unit_;
  double total_ = 0;
};

}  // namespace headrace::pipeline
