#include "headrace/pipeline/local/weighing.h"

#include <algorithm>

#include "headrace/pipeline/loss.h"

namespace headrace::pipeline {

at::Tensor Weighing::cotangent(const at::Tensor& loss, int64_t rows, const Reduced& reduced) {
  const graph::TensorType type = graph::TensorType::of(loss);
  const double count = reduced.count.value_or(static_cast<double>(rows));
  if (!averages_) return filled(type, 1);
  if (!unit_) {
    are_sums_ = reduced.is_sum;
    unit_ = are_sums_ ? 1 : std::max(count, static_cast<double>(rows));
  }
  const double weight = are_sums_ ? 1 : count;
  total_ += weight;
  return filled(type, weight / *unit_);
}

}  // namespace headrace::pipeline
