#include "headrace/pipeline/loss.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/full.h>

#include "headrace/base/error.h"

namespace headrace::pipeline {

double LossShare::weight(Reduction reduction) const {
  if (count && reduction == Reduction::sum) {
    fail<ArgumentError>(
        "Pipeline.step: (sum, count) stands for a mean. Leave out reduction=\"sum\".");
  }
  return reduction == Reduction::sum || count ? 1 : size();
}

double total_size(const std::vector<LossShare>& shares) {
  double total = 0;
  for (const LossShare& share : shares) total += share.size();
  return total;
}

Loss combine(const std::vector<LossShare>& shares, Reduction reduction, double divisor) {
  const double total = reduction == Reduction::sum ? 1 : total_size(shares);
  double sum = 0;
  for (const LossShare& share : shares)
    sum += share.weight(reduction) / total * share.value.item<double>();
  return {.value = filled(graph::TensorType::of(shares[0].value), sum),
          .correction = reduction == Reduction::sum || total == 0 ? 1 : divisor / total};
}

graph::Tensors divide_by_count(graph::Tensors loss) {
  graph::check_loss(loss);
  if (loss.size() == 1) return loss;
  const c10::ScalarType dtype = loss[0].scalar_type();
  const c10::ScalarType wide = at::toOpMathType(dtype);
  return {loss[0].to(wide).div(loss[1].to(loss[0].device(), wide).reshape({})).to(dtype)};
}

at::Tensor filled(const graph::TensorType& type, double value) {
  // Filled in double precision, so that a half-precision overflow gives infinity and no error.
  return at::full(type.sizes, value, at::dtype(c10::kDouble)).to(type.device, type.dtype);
}

}  // namespace headrace::pipeline
