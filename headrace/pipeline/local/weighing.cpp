#include "headrace/pipeline/local/weighing.h"

#include <algorithm>

namespace headrace::pipeline {

at::Tensor Weighing::cotangent(const LossShare& share) {
  const graph::TensorType type = graph::TensorType::of(share.value);
  if (!averages_) return filled(type, 1);
  if (!unit_) {
    are_sums_ = share.has_term(Reduction::sum) && !share.has_term(Reduction::mean);
    unit_ = are_sums_ ? 1 : std::max(share.count(), static_cast<double>(share.rows));
  }
  const double weight = are_sums_ ? 1 : share.count();
  total_ += weight;
  return filled(type, weight / *unit_);
}

}  // namespace headrace::pipeline
