#include "headrace/pipeline/loss.h"

#include <ATen/ops/full.h>

#include <cmath>

#include "headrace/base/error.h"

namespace headrace::pipeline {
namespace {

bool contradicts(const LossShare& share, Reduction reduction) {
  return share.reduction().value_or(reduction) != reduction;
}

// What its means are over, for each row.
std::vector<double> counts_per_row(const LossShare& share) {
  std::vector<double> counts = share.reduced.mixed_counts;
  for (double& count : counts) count /= static_cast<double>(share.rows);
  return counts;
}

// A mask can also decide how many elements there are, or a constant to divide by.
bool counts_alike(const LossShare& left, const LossShare& right) {
  const graph::Counted& one = left.reduced;
  const graph::Counted& other = right.reduced;
  const bool same_form = one.count || left.rows != right.rows ||
                         (one.elements == other.elements && one.scale == other.scale);
  return same_form && counts_per_row(left) == counts_per_row(right);
}

}  // namespace

std::optional<Reduction> LossShare::reduction() const {
  const auto is_multiple = [&](double number) {
    const double times = std::abs(number) / static_cast<double>(rows);
    return times > 0.5 && std::abs(times - std::round(times)) < 1e-6 * times;
  };
  // A factor that may have been made from the number of rows turns the one into the other.
  if (reduced.kind == graph::ReductionKind::mean &&
      !(reduced.scale && is_multiple(*reduced.scale))) {
    return Reduction::mean;
  }
  if (reduced.kind == graph::ReductionKind::sum &&
      !(reduced.scale && is_multiple(1 / *reduced.scale)) &&
      (reduced.is_declared || is_multiple(static_cast<double>(reduced.elements)))) {
    return Reduction::sum;
  }
  return std::nullopt;
}

double LossShare::weight(Reduction reduction) const {
  return reduction == Reduction::sum || returns_count ? 1 : count();
}

double total_count(const std::vector<LossShare>& shares) {
  double total = 0;
  for (const LossShare& share : shares) total += share.count();
  return total;
}

void check_reduction(const LossShare& share, Reduction reduction, bool is_weighed) {
  if (is_weighed && share.reduced.is_declared && contradicts(share, reduction)) {
    const std::string_view actual = reduction == Reduction::mean ? "sum" : "mean";
    fail<ArgumentError>("Pipeline.step: the loss is a ", actual, ", so micro-batches would be ",
                        "weighed wrongly. Pass reduction=\"", actual, "\".");
  }
  if (share.returns_count && reduction == Reduction::sum) {
    fail<ArgumentError>(
        "Pipeline.step: (sum, count) stands for a mean. Leave out reduction=\"sum\".");
  }
}

at::Tensor filled(const graph::TensorType& type, double value) {
  // Filled in double precision, so that a half-precision overflow gives infinity and no error.
  return at::full(type.sizes, value, at::dtype(c10::kDouble)).to(type.device, type.dtype);
}

std::string_view Loss::warning() const {
  if (shares_.size() == 1) return {};
  if (contradicts(shares_[0], reduction_)) {
    return "Pipeline.step: the loss seems to reduce over the rows in another way than reduction "
           "says, and the gradients then differ from the whole batch's. Pass reduction=\"sum\" for "
           "a sum and \"mean\" for a mean.";
  }
  if ((reduction_ == Reduction::sum || shares_[0].returns_count) &&
      shares_[0].reduced.has_fixed_term) {
    return "Pipeline.step: the loss is a sum with a term that does not depend on the batch, which "
           "each micro-batch adds again. Give that term a backward() of its own, or use a mean.";
  }
  for (size_t i = 1; i < shares_.size() && reduction_ == Reduction::mean; ++i) {
    if (counts_alike(shares_[i - 1], shares_[i])) continue;
    return "Pipeline.step: the loss holds a mean over ignored, masked or weighted targets, written "
           "out or mixed with other terms. Micro-batches count different numbers of targets but "
           "are weighed by their rows, so the gradients differ from the whole batch's. Return "
           "(sum, count) from loss_fn.";
  }
  return {};
}

std::vector<double> Loss::weights() const {
  const double total = reduction_ == Reduction::sum ? 1 : total_count(shares_);
  std::vector<double> weights;
  weights.reserve(shares_.size());
  for (const LossShare& share : shares_) weights.push_back(share.weight(reduction_) / total);
  return weights;
}

at::Tensor Loss::value() const {
  double sum = 0;
  auto share = shares_.begin();
  for (const double weight : weights()) {
    if (weight != 0) sum += weight * share->value.item<double>();  // a mean over nothing is NaN
    ++share;
  }
  return filled(graph::TensorType::of(shares_[0].value), sum);
}

double Loss::correction() const {
  const double total = total_count(shares_);
  return reduction_ == Reduction::sum || total == 0 ? 1 : divisor_ / total;
}

}  // namespace headrace::pipeline
