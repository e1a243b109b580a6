#include "headrace/pipeline/loss.h"

#include <ATen/ops/full.h>

#include <algorithm>
#include <cmath>

#include "headrace/base/error.h"

namespace headrace::pipeline {
namespace {

std::optional<Reduction> reduction_of(const graph::LossTerm& term, int64_t rows) {
  const auto is_multiple = [&](double number) {
    const double times = std::abs(number) / static_cast<double>(rows);
    return times > 0.5 && std::abs(times - std::round(times)) < 1e-6 * times;
  };
  // A factor that may have been made from the number of rows turns the one into the other.
  if (term.kind == graph::ReductionKind::mean && !(term.scale && is_multiple(*term.scale))) {
    return Reduction::mean;
  }
  if (term.kind == graph::ReductionKind::sum && !(term.scale && is_multiple(1 / *term.scale)) &&
      (term.is_declared || is_multiple(static_cast<double>(term.elements)))) {
    return Reduction::sum;
  }
  return std::nullopt;
}

Reduction opposite(Reduction reduction) {
  return reduction == Reduction::mean ? Reduction::sum : Reduction::mean;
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
  const bool same_form = one.count || left.rows != right.rows || one.terms == other.terms;
  return same_form && counts_per_row(left) == counts_per_row(right);
}

}  // namespace

bool LossShare::has_term(Reduction reduction) const {
  return std::ranges::any_of(reduced.terms, [&](const graph::LossTerm& term) {
    return reduction_of(term, rows) == reduction;
  });
}

bool LossShare::is_neither_sum_nor_mean() const {
  return std::ranges::count(reduced.terms, graph::ReductionKind::other, &graph::LossTerm::kind) >
             0 ||
         (has_term(Reduction::sum) && has_term(Reduction::mean));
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
  const auto is_opposite = [&](const graph::LossTerm& term) {
    return term.is_declared && reduction_of(term, share.rows) == opposite(reduction);
  };
  const std::vector<graph::LossTerm>& terms = share.reduced.terms;
  if (is_weighed && !terms.empty() && std::ranges::all_of(terms, is_opposite)) {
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
  if (shares_[0].is_neither_sum_nor_mean()) {
    return "Pipeline.step: the loss seems to be neither a sum nor a mean over the rows, so its "
           "gradients differ from the whole batch's. Make all its terms sums or all means, or "
           "compute it from pipe(x) and call backward().";
  }
  if (shares_[0].has_term(opposite(reduction_))) {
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
